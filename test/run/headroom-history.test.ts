import * as v from "valibot";
import { expect, test } from "vitest";
import { type EventOf, EventSchema } from "../../src/protocol/events";
import { HeadroomHistory } from "../../src/run/headroom-history";

function history(steps: number, outputsAt: (step: number) => Record<string, object>) {
  const made = new HeadroomHistory();
  for (let step = 0; step < steps; step++) {
    const layers = Object.entries(outputsAt(step)).map(([module, values]) => ({
      module,
      compute: "float16",
      outputs: [{ name: "output", dtype: "float16", shape: [8], min: 0, ...values }],
    }));
    const event = { type: "layers", seq: step, time: 0, step, model: "Model", layers };
    made.add(v.parse(EventSchema, event) as EventOf<"layers">);
  }
  return made.map();
}

test("a long run keeps its one spike, in a bounded number of columns", () => {
  const map = history(5000, (step) => ({ fc: { max: 65504 / (step === 1234 ? 2 : 1024) } }));
  expect(map?.columns.length).toBeLessThanOrEqual(64);
  const cells = map?.rows[0]?.cells ?? [];
  expect(new Set(cells)).toEqual(new Set([10, 1]));
  const { first = 0, last = 0 } = map?.columns[cells.indexOf(1)] ?? {};
  expect(first <= 1234 && 1234 <= last).toBe(true);
});

test("a mask is no overflow, and a wide dtype has no row", () => {
  const map = history(1, () => ({
    masked: { max: 65504 / 256, inf: 3 },
    failed: { max: 60000, inf: 1 },
    wide: { max: 60000, dtype: "bfloat16" },
  }));
  expect(map?.rows).toEqual([
    { layer: "masked", cells: [8] },
    { layer: "failed", cells: ["overflow"] },
  ]);
});

test("of many layers the tightest are shown, in the model's order", () => {
  const map = history(1, () =>
    Object.fromEntries(Array.from({ length: 100 }, (_, n) => [`fc${n}`, { max: 1.1 ** n }])),
  );
  expect([map?.rows[0]?.layer, map?.rows.at(-1)?.layer, map?.roomier]).toEqual([
    "fc60",
    "fc99",
    60,
  ]);
});
