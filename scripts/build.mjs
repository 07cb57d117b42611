// Builds everything that ships into dist/.
import { readdirSync } from "node:fs";
import { build } from "esbuild";
import { buildKernels } from "./build-kernels.mjs";
import { bundleProbe } from "./bundle-probe.mjs";
import { root } from "./paths.mjs";

const common = {
  absWorkingDir: root,
  bundle: true,
  minify: true,
  keepNames: true,
  sourcemap: "linked",
  logLevel: "warning",
};

const pages = readdirSync(`${root}/webview`, { withFileTypes: true })
  .filter((entry) => entry.isDirectory() && entry.name !== "shared")
  .map((entry) => [entry.name, `webview/${entry.name}/main.tsx`]);

await buildKernels();
bundleProbe();
await Promise.all([
  build({
    ...common,
    entryPoints: {
      extension: "src/extension/main.ts",
      cli: "src/cli/main.ts",
      worker: "src/node/worker.ts",
    },
    outdir: "dist",
    platform: "node",
    target: "node20",
    // ws tries these two native add-ons and works without them.
    external: ["vscode", "bufferutil", "utf-8-validate"],
  }),
  build({
    ...common,
    entryPoints: Object.fromEntries(pages),
    outdir: "dist/webview",
    target: "es2022",
    loader: { ".ttf": "file" },
  }),
]);
