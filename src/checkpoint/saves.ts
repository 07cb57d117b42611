import { bundledFiles } from "./layouts/bundle";
import { isDeepSpeedPart } from "./layouts/deepspeed";
import { isDistributedPart } from "./layouts/distributed";

/** The checkpoints that a run's saved files make up: a Trainer's six files are one folder. */
export function checkpointsAmong(saved: readonly string[]): string[] {
  const parts = saved.map((path) => {
    const name = path.replace(/.*[\\/]/, "");
    return { path, name, folder: path.slice(0, -name.length - 1) };
  });
  const namesIn = new Map<string, string[]>();
  for (const { folder, name } of parts) {
    const names = namesIn.get(folder) ?? [];
    namesIn.set(folder, names);
    names.push(name);
  }
  const bundles = new Map([...namesIn].map(([folder, names]) => [folder, bundledFiles(names)]));
  const roots = parts.map(({ path, name, folder }) => {
    const bundled = bundles.get(folder) ?? [];
    const isPart =
      isDeepSpeedPart(name) ||
      isDistributedPart(name) ||
      (bundled.length > 1 && bundled.includes(name));
    return isPart ? folder : path;
  });
  return [...new Set(roots)];
}
