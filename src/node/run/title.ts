import { describeProgress, fileName, joinParts } from "../../run/describe";
import { openFailures } from "../../run/incidents/incident";
import { currentRanks, findingsOf, isFault } from "../../run/run";
import { tallyFindings, tallyIncidents } from "../../run/tally";
import { coverageOfRun, type RunSource, statusOfRun, storyOfRun } from "./source";

/** The script's name. */
export function runTitle(run: RunSource): string {
  return fileName(run.processes.find(({ start }) => start)?.start?.script ?? run.key);
}

export function runProgress(run: RunSource): string {
  const status = statusOfRun(run);
  const ranks = currentRanks(run.processes);
  // A launcher kills the other ranks when one raises, and it is that one which tells what happened.
  const failures = status === "killed" ? openFailures(storyOfRun(run).incidents) : [];
  const telling =
    failures.find(({ process }) => process.failure && ranks.includes(process))?.process ??
    ranks.find((process) => run.statusOf(process) === status);
  return telling ? describeProgress(telling, run.statusOf(telling)) : "unreadable";
}

/** "finished, 60 steps · 1 error". */
export function runSummary(run: RunSource): string {
  return joinParts([
    runProgress(run),
    runCoverage(run),
    tallyFindings(findingsOf(run.processes).filter(isFault)),
    tallyIncidents(storyOfRun(run).incidents),
  ]);
}

/** Two words for a run in which whole steps were not checked. */
export function runCoverage(run: RunSource): string | undefined {
  const { watched } = coverageOfRun(run);
  return watched === "none" ? "not watched" : watched === "some" ? "partly watched" : undefined;
}
