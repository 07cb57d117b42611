// The layers of a running trainer, as the checks reach them. Each connection only watches.
import { Failure } from "../../failure";
import { type Layer, layerTitle } from "../../run/layers";
import type { ProcessState } from "../../run/process";
import { isRunning } from "../../run/run";
import type { LiveTensors } from "../tensors/live-layers";
import type { RunSource } from "./source";

interface Trainer {
  run: RunSource;
  process: ProcessState;
}

export function hasLiveTensors({ run, process }: Trainer): boolean {
  const status = run.statusOf(process);
  // A silent trainer may only be slow, so it is worth a try.
  return isRunning(status) || status === "silent";
}

export function liveTensorsOf({ run, process }: Trainer, layer: Layer): LiveTensors {
  const name = { model: layer.model, module: layer.module };
  return {
    title: layerTitle(layer),
    measures: layer.measures,
    trainer: { name, connect: () => run.connect(process) },
    async load(signal, operandsOnly) {
      const client = await run.connect(process);
      try {
        return await client.tensors({ ...name, operandsOnly }, signal);
      } finally {
        client.close();
      }
    },
  };
}

/** The linear and MoE layers among `all`, each with a title of its own. */
export function linearLayersOf(trainer: Trainer, all: readonly Layer[]): LiveTensors[] {
  const layers = all.filter(makesProducts);
  if (layers.length === 0) {
    throw new Failure(
      "no-linear-layers",
      "The trainer has not called a linear or MoE layer yet. If it has one, try again in a moment.",
    );
  }
  const hasSeveralModels = new Set(layers.map(({ model }) => model)).size > 1;
  return layers.map((layer) => ({
    ...liveTensorsOf(trainer, layer),
    model: hasSeveralModels ? layer.model : undefined,
    title: hasSeveralModels && layer.module ? `${layer.model}: ${layer.module}` : layerTitle(layer),
  }));
}

function makesProducts({ class: name, measures }: Layer): boolean {
  const hasMatrix = measures?.parameters.some(
    (it) => it.name === "weight" && it.shape.length === 2,
  );
  return Boolean(
    measures?.tokensPerExpert ||
      /Linear|^Conv1D$/.test(name) ||
      (hasMatrix && !/Embed|Norm/.test(name)),
  );
}
