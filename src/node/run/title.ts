import { describeProgress, fileName } from "../../run/describe";
import { currentRanks } from "../../run/run";
import { coverageOfRun, type RunSource, statusOfRun } from "./source";

/** The script's name. */
export function runTitle(run: RunSource): string {
  return fileName(run.processes.find(({ start }) => start)?.start?.script ?? run.key);
}

export function runProgress(run: RunSource): string {
  const status = statusOfRun(run);
  const telling = currentRanks(run.processes).find((process) => run.statusOf(process) === status);
  return telling ? describeProgress(telling, status) : "unreadable";
}

/** Two words for a run in which whole steps were not checked. */
export function runCoverage(run: RunSource): string | undefined {
  const { watched } = coverageOfRun(run);
  return watched === "none" ? "not watched" : watched === "some" ? "partly watched" : undefined;
}
