import { announce, isExecutable, onPath, quit, run } from "./shell.mjs";

const ON_A_MAC = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome";

/** The browser that drives the editor in tests. Where root can, it installs Debian's. */
export function findChromium() {
  if (!installed() && process.getuid?.() === 0 && onPath("apt-get")) {
    announce("Installing Chromium");
    run("apt-get", ["update"]);
    run("apt-get", ["install", "-y", "--no-install-recommends", "chromium", "fonts-dejavu-core"]);
  }
  return (
    installed() ??
    quit("The editor tests need Chromium or Chrome. Install one, or set CHROMIUM to its path.")
  );
}

function installed() {
  const found = ["chromium", "chromium-browser", "google-chrome", "chrome"].map(onPath);
  return process.env.CHROMIUM ?? [...found, ON_A_MAC].find((path) => path && isExecutable(path));
}
