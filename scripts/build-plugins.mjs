// What keeps the extension's activation short.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { root } from "./paths.mjs";

/**
 * esbuild copies all 300 members of `vscode` for each file that imports it, which was a quarter of
 * the activation. This stands in for it with named exports, of which the unused are dropped.
 */
export const vscodeByName = {
  name: "vscode-by-name",
  setup(build) {
    build.onResolve({ filter: /^vscode$/ }, ({ kind, path }) =>
      kind === "import-statement" ? { path, namespace: "api" } : { path, external: true },
    );
    build.onLoad({ filter: /./, namespace: "api" }, () => {
      const types = readFileSync(join(root, "node_modules/@types/vscode/index.d.ts"), "utf8");
      const values = types.matchAll(/^(?:\t| {4})export (?:const|class|enum|namespace) (\w+)/gm);
      const exports = [...new Set([...values].map(([, name]) => name))].map(
        (name) => `export const ${name} = /* @__PURE__ */ member("${name}");`,
      );
      const head = 'const api = require("vscode"); const member = (name) => api[name];';
      return { contents: [head, ...exports].join("\n") };
    });
  },
};

/**
 * Sends `await import(path)` to a bundle of its own, so that it is not even parsed until then.
 * @param {Record<string, string>} bundles The bundle's name for each path, as the import spells it.
 */
export function loadedOnNeed(bundles) {
  return {
    name: "loaded-on-need",
    setup(build) {
      build.onResolve({ filter: /./ }, ({ kind, path }) =>
        kind === "dynamic-import" && path in bundles
          ? { path: `./${bundles[path]}.js`, external: true }
          : undefined,
      );
    },
  };
}
