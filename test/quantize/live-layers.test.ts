import { expect, test } from "vitest";
import { batchesOf, checkLiveLayers, type LiveTensors } from "../../src/node/tensors/live-layers";

function layers(count: number, width?: number, load: LiveTensors["load"] = () => Promise.reject()) {
  const activations = [{ shape: [32, width ?? 0] }];
  const parameters = [{ shape: [width ?? 0, width ?? 0] }];
  const measures = width ? { parameters, inputs: activations, outputs: activations } : undefined;
  return Array.from({ length: count }, (_, index) => ({ title: `${index}`, measures, load }));
}

test.each([
  ["small", layers(100, 128), [48, 48, 4]],
  ["a small model's", layers(10, 2048), [2, 2, 2, 2, 2]],
  ["a large model's", layers(70, 2048), Array(10).fill(7)],
  ["huge", layers(5, 16384), [2, 2, 1]],
  ["unmeasured", layers(3), [2, 1]],
])("%s layers are asked for as many at once as fit", (_size, given, sizes) => {
  expect(batchesOf(given).map((batch) => batch.length)).toEqual(sizes);
});

test("when one layer fails, the rest of its batch is called off", async () => {
  const signals: AbortSignal[] = [];
  const failing = layers(60, 16, async (signal) => {
    signals.push(signal);
    throw new Error("gone");
  });
  await expect(checkLiveLayers(failing, {})).rejects.toThrow("gone");
  expect(signals.map(({ aborted }) => aborted)).toEqual(Array(48).fill(true));
});
