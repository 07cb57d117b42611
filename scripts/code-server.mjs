import { spawnSync } from "node:child_process";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { root, tools } from "./paths.mjs";
import { announce, isExecutable, onPath, quit, run } from "./shell.mjs";

const fromConda = join(tools, "code-server");
const fromNpm = join(tools, "code-server-npm");
const launcher = join(fromNpm, "code-server");

const WAYS_OUT = `code-server did not install from npm, where it has to be compiled. That takes a C++
  compiler, make, Python, the Kerberos headers (libkrb5-dev on Debian) and access to github.com.
  A ready build is quicker. Put one of these on PATH, and run this again:
    micromamba    https://mamba.readthedocs.io
    code-server   https://coder.com/docs/code-server/install
  \`npm start -- --headless\` needs no editor.`;

/** The path of code-server, which is VS Code served to a browser. Installs it if need be. */
export function findCodeServer() {
  return installed() ?? install();
}

/** The folder of the code-server whose VS Code is the oldest that `engines` allows, for PATH. */
export function oldestCodeServerFolder() {
  const { engines } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
  // code-server 4.N is VS Code 1.N.
  const version = `4.${engines.vscode.split(".")[1]}`;
  const prefix = join(tools, `code-server-${version}`);
  if (!isExecutable(join(prefix, "bin", "code-server"))) {
    announce(`Installing code-server ${version} into .tools/`);
    const conda =
      findConda() ?? quit("The oldest VS Code is installed with micromamba. Put it on PATH.");
    installFromConda(conda, prefix, version);
  }
  return join(prefix, "bin");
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
  const conda = findConda();
  if (conda) installFromConda(conda, fromConda, "4.114");
  else installFromNpm();
  return installed() ?? quit("code-server did not install. Put one on PATH and run this again.");
}

function findConda() {
  return onPath("micromamba") ?? onPath("mamba") ?? onPath("conda");
}

function installFromConda(conda, prefix, version) {
  const channel = ["--override-channels", "-c", "conda-forge"];
  run(conda, ["create", "-y", "-p", prefix, ...channel, `code-server=${version}`]);
}

/** Each code-server release runs on one major version of Node, so it gets its own. */
function installFromNpm() {
  const bin = join(fromNpm, "node_modules", ".bin");
  const env = {
    ...process.env,
    PATH: `${bin}${delimiter}${process.env.PATH}`,
    // Its install script asks root for this setting, which npm no longer has as a flag.
    npm_config_unsafe_perm: "true",
  };
  // What a failed try has left would break this one.
  rmSync(fromNpm, { recursive: true, force: true });
  mkdirSync(fromNpm, { recursive: true });
  writeFileSync(join(fromNpm, "package.json"), '{"private": true}\n');
  announce("There is no micromamba, so it is compiled from its npm package. That takes minutes");
  for (const name of ["node@22", "code-server@4.114"]) {
    const options = { cwd: fromNpm, env, stdio: "inherit" };
    if (spawnSync("npm", ["install", name], options).status !== 0) quit(WAYS_OUT);
  }
  const script =
    '#!/bin/sh\nbin="$(dirname "$0")/node_modules/.bin"\nexec "$bin/node" "$bin/code-server" "$@"\n';
  writeFileSync(launcher, script, { mode: 0o755 });
}
