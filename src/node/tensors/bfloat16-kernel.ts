import { readFileSync } from "node:fs";
import { join } from "node:path";
import { type Bfloat16Exports, Bfloat16Kernel } from "../../numeric/bfloat16-kernel";

declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object;
  Instance: new (module: object) => { exports: Bfloat16Exports };
};

/** An instance of its own, so that it leaves the chunk in the other kernels alone. */
export function loadBfloat16Kernel(dist: string): Bfloat16Kernel {
  const module = new WebAssembly.Module(readFileSync(join(dist, "kernels.wasm")));
  return new Bfloat16Kernel(new WebAssembly.Instance(module).exports);
}
