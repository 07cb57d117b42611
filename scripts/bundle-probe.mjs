import { cpSync, existsSync, rmSync } from "node:fs";
import { basename, join } from "node:path";
import { root, tools, venvPython } from "./paths.mjs";
import { findPython } from "./python.mjs";
import { announce, run } from "./shell.mjs";

// The last release that runs on Python 3.10.
const WEBSOCKETS = "16.1.1";

/**
 * Copies the probe to dist/probe, for launching with no pip install. Its websockets goes inside
 * the package, where it cannot shadow the user's own.
 */
export function bundleProbe() {
  const download = join(tools, `websockets-${WEBSOCKETS}`);
  const metadata = join(download, `websockets-${WEBSOCKETS}.dist-info`);
  if (!existsSync(metadata)) {
    announce("Fetching websockets for the bundled probe");
    const python = existsSync(venvPython) ? venvPython : findPython();
    const flags = ["--no-deps", "--no-compile", "--target", download];
    run(python, ["-m", "pip", "install", ...flags, `websockets==${WEBSOCKETS}`]);
  }

  const probe = join(root, "dist", "probe", "ulpscope");
  const vendored = join(probe, "_vendor", "websockets");
  const purePython = {
    recursive: true,
    filter: (path) => !/^__pycache__$|\.(so|pyd|c)$/.test(basename(path)),
  };
  rmSync(probe, { recursive: true, force: true }); // or a deleted module would still ship
  cpSync(join(root, "python", "ulpscope"), probe, purePython);
  cpSync(join(download, "websockets"), vendored, purePython);
  cpSync(join(metadata, "licenses", "LICENSE"), join(vendored, "LICENSE"));
}
