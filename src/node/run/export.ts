// A run as a file to pass on: an HTML report, or a trace for Perfetto.
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Failure } from "../../failure";
import { causeCard, findingCard } from "../../run/finding-card";
import { troublesOf } from "../../run/overview";
import { profilesOfOneRank } from "../../run/profile";
import { gravestFirst } from "../../run/run";
import { reportHtml } from "../../run/timeline/html";
import { traceOf } from "../../run/timeline/perfetto";
import { timelineOf } from "../../run/timeline/timeline";
import { caveatsOfRun, type RunSource, storyOfRun } from "./source";
import { runProgress, runTitle } from "./title";

/** The file cannot ask for more as its reader zooms in, so it holds more than a page is sent. */
const REPORT_BUCKETS = 12_000;

/** `bundles` is the folder of the pages' scripts. */
export async function exportReport(run: RunSource, path: string, bundles: string): Promise<void> {
  const { processes } = run;
  const script = await readFile(join(bundles, "report.js"), "utf8");
  const style = await readFile(join(bundles, "report.css"), "utf8");
  const story = storyOfRun(run);
  const { cause } = troublesOf(processes, story, (it) => run.statusOf(it));
  const page = {
    title: runTitle(run),
    progress: runProgress(run),
    cause: cause && causeCard(cause, () => false),
    timeline: timelineOf(story, processes, {}, REPORT_BUCKETS),
    findings: gravestFirst(processes).map((it) => findingCard(it, false)),
    profiles: profilesOfOneRank(processes),
    ...caveatsOfRun(run),
  };
  await write(path, reportHtml(page, { script, style }));
}

export function exportTrace(run: RunSource, path: string): Promise<void> {
  return write(path, JSON.stringify(traceOf(storyOfRun(run), run.processes)));
}

function write(path: string, text: string): Promise<void> {
  return writeFile(path, text).catch(({ code }: NodeJS.ErrnoException) => {
    throw new Failure(
      "cannot-write",
      `Could not write ${path} (${code}). Name a file in a folder that exists and has room.`,
    );
  });
}
