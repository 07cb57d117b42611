// What `report --json` adds on request: the curves and the layer ranges that the editor shows.
import { chartsOf } from "../run/dashboard";
import { headroomBits } from "../run/headroom";
import { LayerTree, tensorsOf } from "../run/layers";
import type { ProcessState } from "../run/process";
import { currentRanks } from "../run/run";

/** For each rank, across its restarts. A long curve keeps the extremes of each span of steps. */
export function curvesJson(processes: readonly ProcessState[]) {
  return currentRanks(processes).flatMap((process) =>
    chartsOf(process, processes).flatMap(({ metric, lines }) =>
      lines.map(({ optimizer, steps, values }) => ({
        ...whose(process),
        metric,
        optimizer,
        steps,
        values,
      })),
    ),
  );
}

/** For each rank, every layer as it was last measured. One that never was has no `tensors`. */
export function layersJson(processes: readonly ProcessState[]) {
  return currentRanks(processes).flatMap((process) =>
    new LayerTree(process).all().map(({ model, module, class: name, step, health, measures }) => ({
      ...whose(process),
      model,
      module,
      class: name,
      health: health.kind,
      step,
      compute: measures?.compute,
      file: measures?.file,
      line: measures?.line,
      tensors:
        measures && tensorsOf(measures).map((it) => ({ ...it, headroomBits: headroomBits(it) })),
    })),
  );
}

function whose({ id, rank, replica }: ProcessState) {
  return { process: id, rank, replica };
}
