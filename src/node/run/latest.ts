// Finds the run that was written to last, for a command that was not given one.
import { readdir, stat } from "node:fs/promises";
import { basename, join, resolve } from "node:path";
import { Failure } from "../../failure";
import { RECORD_SUFFIX } from "../../protocol/events";
import { RUNS_FOLDER } from "./launch";

/** Returns `path`, unless that is a folder of runs. With no path, looks in `.ulpscope/runs`. */
export async function runOrLatest(path: string | undefined): Promise<string> {
  if (path !== undefined && (await lastWritten(path)) !== undefined) return path;
  const folder = path ?? RUNS_FOLDER;
  const isProbes = basename(resolve(folder)) === ".ulpscope";
  const latest = await latestIn(isProbes ? join(folder, "runs") : folder);
  const found = latest ?? path;
  if (found !== undefined) return found;
  throw new Failure(
    "no-record",
    `There is no run in ${resolve(RUNS_FOLDER)}. Give a run's folder, or go to where the trainer was started.`,
  );
}

async function latestIn(folder: string): Promise<string | undefined> {
  let latest: { path: string; time: number } | undefined;
  for (const name of await namesIn(folder)) {
    const path = join(folder, name);
    const time = await lastWritten(path);
    if (time !== undefined && time >= (latest?.time ?? -Infinity)) latest = { path, time };
  }
  return latest?.path;
}

/** Undefined for a folder with no record. */
async function lastWritten(folder: string): Promise<number | undefined> {
  const records = (await namesIn(folder)).filter((name) => name.endsWith(RECORD_SUFFIX));
  const found = await Promise.all(records.map((it) => stat(join(folder, it)).catch(() => {})));
  return found.length > 0 ? Math.max(...found.map((it) => it?.mtimeMs ?? 0)) : undefined;
}

async function namesIn(folder: string): Promise<string[]> {
  return (await readdir(folder).catch(() => [])).sort();
}
