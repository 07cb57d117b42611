import {
  bundledFiles,
  FSDP_FOLDER,
  isDeepSpeedPart,
  isDistributedPart,
  RANDOM_STATE,
  SAVE_FOLDER,
} from "./layouts/file-names";

function split(path: string) {
  const name = path.replace(/.*[\\/]/, "");
  return { name, folder: path.slice(0, -name.length - 1) };
}

/** The checkpoints that a run's saved files make up: a Trainer's six files are one folder. */
export function checkpointsAmong(saved: readonly string[]): string[] {
  const namesIn = new Map<string, string[]>();
  for (const { folder, name } of saved.map(split)) {
    const names = namesIn.get(folder) ?? [];
    namesIn.set(folder, names);
    names.push(name);
  }
  const bundles = new Map([...namesIn].map(([folder, names]) => [folder, bundledFiles(names)]));
  // A trainer's folder counts from its first file on, or one that was cut short there would pass.
  const saves = new Set(
    [...bundles].flatMap(([folder, names]) => {
      const isNamed = names.length > 0 && SAVE_FOLDER.test(split(folder).name);
      return isNamed || names.some((name) => RANDOM_STATE.test(name)) ? folder : [];
    }),
  );
  const roots = saved.map((path) => {
    const { name, folder } = split(path);
    const isSharded = isDeepSpeedPart(name) || isDistributedPart(name);
    const above = split(folder);
    if (isSharded && (saves.has(above.folder) || FSDP_FOLDER.test(above.name))) return above.folder;
    if (FSDP_FOLDER.test(name)) return folder;
    const bundled = bundles.get(folder) ?? [];
    const isPart = saves.has(folder) || isSharded || (bundled.length > 1 && bundled.includes(name));
    return isPart ? folder : path;
  });
  return [...new Set(roots)];
}
