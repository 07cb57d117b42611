import { readFileSync } from "node:fs";
import { join } from "node:path";
import { type KernelExports, Kernels } from "../../numeric/kernels";

// TypeScript declares WebAssembly only along with the DOM.
declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object;
  Instance: new (module: object) => { exports: KernelExports };
};

/** `dist` is the folder that the build wrote. */
export function loadKernels(dist: string): Kernels {
  const module = new WebAssembly.Module(readFileSync(join(dist, "kernels.wasm")));
  return new Kernels(new WebAssembly.Instance(module).exports);
}
