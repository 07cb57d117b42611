// For editors other than VS Code, which have no extension to say which run to show.
import { readdir } from "node:fs/promises";
import { join, resolve } from "node:path";
import { RunFolder } from "../node/run/folder";
import { RUNS_FOLDER } from "../node/run/launch";
import { poll } from "../node/run/poll";
import { marksOf, type RunMarks, revisionOf } from "./marks";

const POLL_MS = 1000;

/** Follows `runDir`, or else the workspace's newest run, for as long as the server lives. */
export function followRun(
  workspace: string,
  runDir: string | undefined,
  show: (marks: RunMarks) => void,
): Promise<void> {
  let run: RunFolder | undefined;
  let shown = revisionOf([]);
  return poll(POLL_MS, new AbortController().signal, async () => {
    const folder = runDir ? resolve(workspace, runDir) : await newestRun(workspace);
    if (run?.key !== folder) run = folder ? new RunFolder(folder) : undefined;
    await run?.refresh();
    const processes = run?.processes ?? [];
    const revision = revisionOf(processes);
    if (revision !== shown) show(marksOf(processes));
    shown = revision;
  });
}

/** Their names begin with the time. */
async function newestRun(workspace: string): Promise<string | undefined> {
  const runs = join(workspace, RUNS_FOLDER);
  const names = await readdir(runs).catch(() => []);
  const newest = names
    .filter((name) => /^\d/.test(name))
    .sort()
    .at(-1);
  return newest && join(runs, newest);
}
