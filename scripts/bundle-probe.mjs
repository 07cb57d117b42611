export function bundleProbe() {}
