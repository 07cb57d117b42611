import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { type CapturedLayer, capturedLayer } from "../../src/protocol/captured-layer";
import { PRODUCTS } from "../../src/quantize/layer/plans";
import { type LayerRanking, rankLayer } from "../../src/quantize/layer/rank";
import { kernels, noProgress } from "../numeric/tensors";
import { root, scratch, venvPython } from "../paths";
import { openFile } from "./dumped";

export function captureLayers(which: "seeded" | "distilgpt2"): string {
  const folder = scratch();
  execFileSync(venvPython, [join(root, "test", "quantize", "products_oracle.py"), which, folder], {
    stdio: "pipe",
  });
  return folder;
}

export function expectTorchaosErrors(folder: string, name: string, withinDb: number): LayerRanking {
  const capture = openFile(join(folder, name));
  const ranking = rankLayer(
    kernels,
    capture,
    capturedLayer(capture.metadata) as CapturedLayer,
    noProgress,
  );
  const expected: Record<string, number[]> = JSON.parse(
    readFileSync(join(folder, `${name}.json`), "utf8"),
  );
  for (const [recipe, errors] of Object.entries(expected)) {
    const result = ranking.maps[0]?.results.find((it) => it.recipe === recipe);
    PRODUCTS.forEach((product, index) => {
      // The oracle, too, writes an exact product as 100 dB.
      const gap = Math.min(result?.products[product] ?? NaN, 100) - (errors[index] as number);
      expect.soft(Math.abs(gap), `${recipe} ${product}`).toBeLessThan(withinDb);
    });
  }
  return ranking;
}
