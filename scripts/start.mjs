// `npm start`: the example trainer, with an editor attached or, with --headless, the terminal.
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { codeServerEnvironment, findCodeServer } from "./code-server.mjs";
import { packageExtension } from "./package-extension.mjs";
import { root, tools, venvPython } from "./paths.mjs";
import { setup } from "./setup.mjs";
import { announce, onPath, quit, run } from "./shell.mjs";

const example = join(root, "examples", "fp16_overflow");
const demo = join(tools, "demo");
/** For our own code-server only. They leave the room to the script and to Check Layer. */
const DEMO_SETTINGS = {
  "workbench.startupEditor": "none",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "editor.minimap.enabled": false,
  "chat.disableAIFeatures": true,
};

setup();
if (process.argv.includes("--headless")) {
  await diagnoseInTerminal();
} else {
  const code = usersEditor();
  if (code) openInCode(code, pack());
  else await openInCodeServer(findCodeServer(), pack());
  // The extension attaches by itself to a run that waits for it.
  const trainer = ["-m", "ulpscope", "--wait", "train.py"];
  spawn(venvPython, trainer, { cwd: example, stdio: "inherit" }).on("exit", () => {
    announce("The example has ended. Press F5 in the editor to run it with the fix, in bfloat16.");
    if (!code) console.error("  Ctrl+C here closes the editor.");
  });
}

async function diagnoseInTerminal() {
  const { build } = await import("esbuild");
  const bundle = join(root, "dist", "headless.cjs"); // beside the worker that it starts
  await build({
    entryPoints: [join(root, "scripts", "headless.ts")],
    outfile: bundle,
    bundle: true,
    platform: "node",
    external: ["bufferutil", "utf-8-validate"],
  });
  announce("Training the example in float16");
  run(process.execPath, [bundle, venvPython, example]);
}

/** `code`, if it can show a window from here. */
function usersEditor() {
  const { DISPLAY, WAYLAND_DISPLAY, VSCODE_IPC_HOOK_CLI, WSL_DISTRO_NAME } = process.env;
  const hasScreen = DISPLAY || WAYLAND_DISPLAY || VSCODE_IPC_HOOK_CLI || WSL_DISTRO_NAME;
  return process.platform !== "linux" || hasScreen ? onPath("code") : undefined;
}

function pack() {
  announce("Packaging the extension");
  mkdirSync(demo, { recursive: true });
  packageExtension(join(demo, "ulpscope.vsix"));
  return join(demo, "ulpscope.vsix");
}

function openInCode(code, vsix) {
  announce("Installing Ulpscope into your VS Code and opening the example. Trust its folder.");
  run(code, ["--install-extension", vsix, "--force"]);
  run(code, ["--new-window", example]);
}

async function openInCodeServer(codeServer, vsix) {
  const password = randomBytes(12).toString("base64url");
  const config = join(demo, "config.yaml");
  const yaml = `bind-addr: 127.0.0.1:0\nauth: password\npassword: "${password}"\n`;
  writeFileSync(config, yaml, { mode: 0o600 });
  mkdirSync(join(demo, "data", "User"), { recursive: true });
  writeFileSync(join(demo, "data", "User", "settings.json"), JSON.stringify(DEMO_SETTINGS));
  const profile = [
    ...["--config", config],
    ...["--user-data-dir", join(demo, "data")],
    ...["--extensions-dir", join(demo, "extensions")],
  ];
  const env = codeServerEnvironment(codeServer);
  run(codeServer, [...profile, "--install-extension", vsix, "--force"], { env });

  const quiet = ["--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"];
  const stdio = ["ignore", "pipe", "inherit"];
  const server = spawn(codeServer, [...profile, ...quiet, example], { env, stdio });
  const address = await new Promise((resolve) => {
    let log = "";
    const ended = () => quit(`code-server did not start:\n${log}`);
    server.on("exit", ended);
    server.stdout.on("data", (chunk) => {
      log = (log + chunk).slice(-4096);
      const found = /listening on (http:\S+)/.exec(log)?.[1];
      if (!found) return;
      server.off("exit", ended);
      resolve(found);
    });
  });
  announce(`Open ${address} in a browser. The password is ${password}`);
}
