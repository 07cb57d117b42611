// Compiles src/numeric/assembly into dist/kernels.wasm. The compiler also type-checks it.
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { root } from "./paths.mjs";

const sources = join(root, "src", "numeric", "assembly");
const output = join(root, "dist", "kernels.wasm");

const modified = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;

export async function buildKernels() {
  const inputs = readdirSync(sources).map((name) => join(sources, name));
  inputs.push(fileURLToPath(import.meta.url), join(root, "package-lock.json"));
  // Loading the compiler takes longer than the rest of the build.
  if (inputs.every((input) => modified(input) < modified(output))) return;

  const { main } = await import("assemblyscript/asc");
  const { error, stderr } = await main([
    "src/numeric/assembly/index.ts",
    ...["--baseDir", root, "--outFile", output],
    ...["--enable", "simd", "--runtime", "stub", "--use", "abort="],
    ...["--optimizeLevel", "3", "--shrinkLevel", "0", "--noAssert"],
  ]);
  if (error) throw new Error(`The kernels did not compile:\n${stderr}`, { cause: error });
}
