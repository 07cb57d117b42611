import { spawnSync } from "node:child_process";
import { accessSync, constants } from "node:fs";
import { delimiter, join } from "node:path";
import { root } from "./paths.mjs";

const onWindows = process.platform === "win32";

export function announce(text) {
  console.error(`\n▶ ${text}`);
}

/** Ends the script with a message and no stack trace. */
export function quit(message) {
  console.error(`\n✗ ${message}`);
  process.exit(1);
}

/** Runs a command with its output on the terminal, and ends the script if it fails. */
export function run(command, args, options = {}) {
  // npm and code are .cmd files on Windows, which only a shell can start.
  const shell = /\.cmd$/i.test(command);
  const quote = (word) => (shell ? `"${word}"` : word);
  const { status, signal, error } = spawnSync(quote(command), args.map(quote), {
    cwd: root,
    stdio: "inherit",
    shell,
    ...options,
  });
  if (status !== 0) {
    const cause = error?.message ?? signal ?? `exit code ${status}`;
    quit(`\`${[command, ...args].join(" ")}\` failed (${cause}).`);
  }
}

export function onPath(name) {
  const names = onWindows ? [`${name}.exe`, `${name}.cmd`] : [name];
  return (process.env.PATH ?? "")
    .split(delimiter)
    .flatMap((folder) => names.map((file) => join(folder, file)))
    .find(isExecutable);
}

export function isExecutable(path) {
  try {
    accessSync(path, constants.X_OK);
    return true;
  } catch {
    return false;
  }
}

export function npm(args, options) {
  run(onPath("npm") ?? "npm", args, options);
}

/** Runs a tool from node_modules. */
export function tool(name, args, options) {
  run(join(root, "node_modules", ".bin", onWindows ? `${name}.cmd` : name), args, options);
}
