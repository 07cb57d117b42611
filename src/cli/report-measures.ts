// What `report --json` adds on request: the curves and the layer ranges that the editor shows.
import { chartsOf } from "../run/dashboard";
import { headroomBits } from "../run/headroom";
import { LayerTree, tensorsOf } from "../run/layers";
import type { ProcessState } from "../run/process";
import { attemptsUpTo } from "../run/restarts";
import { currentRanks, trainers } from "../run/run";

/** For each rank of each training. A long curve keeps the extremes of each span of steps. */
export function curvesJson(processes: readonly ProcessState[]) {
  return trainings(processes).flatMap(({ process, attempts, until }) =>
    chartsOf(process, until, attempts).flatMap(({ metric, lines }) =>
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

/** For each of those, every layer as it was last measured. One that never was has no `tensors`. */
export function layersJson(processes: readonly ProcessState[]) {
  return trainings(processes).flatMap(({ process }) =>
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

/**
 * Each rank's latest process with the attempts that it went on from, and then those of the scripts
 * that ran before. `until` leaves out the later ones, whose shards are not this model's.
 */
function trainings(processes: readonly ProcessState[]) {
  const found = [];
  for (let until = trainers(processes); until.length > 0; ) {
    const latest = currentRanks(until).map((process) => {
      const all = attemptsUpTo(process, until);
      const fresh = all.findLastIndex(({ metrics }) => metrics.table.steps[0] === 0);
      return { process, attempts: all.slice(Math.max(0, fresh)), until };
    });
    found.push(...latest);
    const shown = new Set(latest.flatMap(({ attempts }) => attempts));
    until = until.filter((it) => !shown.has(it));
  }
  return found;
}

function whose({ id, rank, replica, start }: ProcessState) {
  return { process: id, rank, replica, script: start?.script };
}
