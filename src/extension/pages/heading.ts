import { statusOfRun } from "../../node/run/source";
import { runProgress, runTitle } from "../../node/run/title";
import { describeLaneAmong, fileName } from "../../run/describe";
import type { RunHeading } from "../../run/pages";
import { currentRanks, isRunning } from "../../run/run";
import type { Shown } from "../runs/focus";

export function headingOf({ run, process }: Shown): RunHeading {
  return {
    key: run.key,
    title: runTitle(run),
    progress: runProgress(run),
    place: "runDir" in run.attachTo ? fileName(run.attachTo.runDir) : run.key,
    rank: describeLaneAmong(process, currentRanks(run.processes)),
    running: isRunning(statusOfRun(run)),
  };
}
