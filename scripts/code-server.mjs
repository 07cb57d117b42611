import { mkdirSync, writeFileSync } from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { tools } from "./paths.mjs";
import { announce, isExecutable, npm, onPath, quit, run } from "./shell.mjs";

const fromConda = join(tools, "code-server");
const fromNpm = join(tools, "code-server-npm");
const launcher = join(fromNpm, "code-server");

/** The path of code-server, which is VS Code served to a browser. Installs it if need be. */
export function findCodeServer() {
  return installed() ?? install();
}

export function codeServerEnvironment(codeServer) {
  return {
    ...process.env,
    // conda-forge's launcher takes `node` from PATH, and no extension runs on an older one.
    PATH: `${dirname(codeServer)}${delimiter}${process.env.PATH}`,
    EXTENSIONS_GALLERY: "{}",
    // Inside a VS Code terminal, the hook would hand our arguments to that window.
    VSCODE_IPC_HOOK_CLI: undefined,
  };
}

function installed() {
  return (
    onPath("code-server") ?? [join(fromConda, "bin", "code-server"), launcher].find(isExecutable)
  );
}

function install() {
  announce("Installing code-server into .tools/");
  const conda = onPath("micromamba") ?? onPath("mamba") ?? onPath("conda");
  if (conda) {
    const channel = ["--override-channels", "-c", "conda-forge"];
    run(conda, ["create", "-y", "-p", fromConda, ...channel, "code-server=4.114"]);
  } else {
    installFromNpm();
  }
  return installed() ?? quit("code-server did not install. Put one on PATH and run this again.");
}

/** Each code-server release runs on one major version of Node, so it gets its own. */
function installFromNpm() {
  const bin = join(fromNpm, "node_modules", ".bin");
  const env = { ...process.env, PATH: `${bin}${delimiter}${process.env.PATH}` };
  mkdirSync(fromNpm, { recursive: true });
  writeFileSync(join(fromNpm, "package.json"), '{"private": true}\n');
  npm(["install", "node@22"], { cwd: fromNpm });
  npm(["install", "--unsafe-perm", "code-server@4.114"], { cwd: fromNpm, env });
  const script =
    '#!/bin/sh\nbin="$(dirname "$0")/node_modules/.bin"\nexec "$bin/node" "$bin/code-server" "$@"\n';
  writeFileSync(launcher, script, { mode: 0o755 });
}
