// Builds everything that ships into dist/.
import { copyFileSync, existsSync, readdirSync } from "node:fs";
import { build } from "esbuild";
import { buildKernels } from "./build-kernels.mjs";
import { loadedOnNeed, vscodeByName } from "./build-plugins.mjs";
import { bundleProbe } from "./bundle-probe.mjs";
import { writeManual } from "./manual.mjs";
import { writeNotices } from "./notices.mjs";
import { root } from "./paths.mjs";

const common = {
  absWorkingDir: root,
  bundle: true,
  metafile: true,
  // Names stay, for stack traces. `keepNames` would make the Python parser ten times slower.
  minifyWhitespace: true,
  minifySyntax: true,
  sourcemap: "linked",
  logLevel: "warning",
};

// The folders without a main.tsx hold components.
const pages = readdirSync(`${root}/webview`)
  .map((name) => [name, `webview/${name}/main.tsx`])
  .filter(([, path]) => existsSync(`${root}/${path}`));

await buildKernels();
bundleProbe();
copyFileSync(`${root}/examples/fp16_overflow/train.py`, `${root}/dist/example.py`);
writeManual(`${root}/dist/manual`);
const builds = await Promise.all([
  build({
    ...common,
    entryPoints: {
      extension: "src/extension/main.ts",
      cli: "src/cli/main.ts",
      worker: "src/node/worker.ts",
      // Loaded only on need, so that neither the command nor the extension starts slower.
      hub: "src/node/checkpoints/hub-library.ts",
      server: "src/server/main.ts",
      lint: "src/server/lint-paths.ts",
      "language-client": "src/extension/language/client.ts",
      "debug-adapter": "src/debug/session.ts",
      ws: "ws",
    },
    outdir: "dist",
    platform: "node",
    target: "node20",
    plugins: [vscodeByName, loadedOnNeed({ ws: "ws", "../../debug/session": "debug-adapter" })],
    // VS Code hands out its API, and watches what is loaded, only through `require`.
    supported: { "dynamic-import": false },
    // ws tries these two native add-ons and works without them.
    external: ["bufferutil", "utf-8-validate"],
    // Its default entry is UMD, whose requires a bundler cannot follow.
    alias: { "jsonc-parser": "jsonc-parser/lib/esm/main.js" },
  }),
  build({
    ...common,
    entryPoints: Object.fromEntries(pages),
    outdir: "dist/webview",
    target: "es2022",
    loader: { ".ttf": "file" },
  }),
]);
writeNotices(builds);
