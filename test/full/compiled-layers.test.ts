// Check Layer on a running trainer whose model is compiled.
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { openCheckpoint } from "../../src/checkpoint/open";
import { memorySource } from "../../src/checkpoint/source";
import { ProbeClient } from "../../src/node/run/client";
import { type CapturedLayer, capturedLayer } from "../../src/protocol/captured-layer";
import { rankLayer } from "../../src/quantize/layer/rank";
import { endpointIn, PATIENCE, recorded, runTrainer } from "../debug/trainer";
import { kernels, noProgress } from "../numeric/tensors";
import { root, scratch } from "../paths";

/** Starts the trainer. What it returns checks a layer, and gives each recipe's errors. */
async function checker(way: string) {
  const runDir = scratch();
  void runTrainer(["--dir", runDir, join(root, "test", "full", "compiled_trainer.py"), way]);
  await recorded(runDir, ({ metrics }) => metrics.latestStep);
  const client = await ProbeClient.connect(await endpointIn(runDir));
  onTestFinished(() => client.close());
  return async (module: string) => {
    const signal = AbortSignal.timeout(PATIENCE.timeout);
    const bytes = await client.tensors({ model: "Net", module }, signal);
    const capture = openCheckpoint(memorySource(module, bytes));
    const layer = capturedLayer(capture.metadata) as CapturedLayer;
    const { maps } = rankLayer(kernels, capture, layer, noProgress);
    // Delayed scaling needs the history that audits keep, and they do not see into compiled code.
    const errors = maps
      .flatMap(({ results }) => results.filter(({ recipe }) => recipe !== "delayed"))
      .map(({ recipe, products }) => [recipe, products]);
    return { errors, note: capture.metadata.get("note") };
  };
}

async function checkLayers(way: string) {
  const check = await checker(way);
  return {
    inner: await check("block.0"),
    head: await check("head"),
    unused: await check("unused"),
  };
}

let eager: ReturnType<typeof checkLayers> | undefined;

test.each([
  "model",
  "forward",
  "block",
  "block in place",
  "model in place",
  "loss function",
  "training step",
])("with a compiled %s, a layer has the errors that it has in eager code", async (way) => {
  eager ??= checkLayers("eager");
  const expected = await eager;
  expect(expected.inner.errors.length).toBeGreaterThan(3);
  expect(expected.inner.errors).not.toEqual(expected.head.errors);
  expect(expected.unused.note).toContain("not called on this step");
  expect(await checkLayers(way)).toEqual(expected);
});
