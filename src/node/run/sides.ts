// Reads a run afresh and in full, for a comparison.
import { Failure } from "../../failure";
import { FullRecord } from "../../run/compare/full-record";
import { type Side, sideOf } from "../../run/compare/side";
import { ProcessState } from "../../run/process";
import { RunFolder } from "./folder";
import type { RunSource } from "./source";

/** `path` is a run's folder or one record. `number` picks one of a folder's runs, from 1. */
export async function readSide(title: string, path: string, number?: number): Promise<Side> {
  const run = (await RunFolder.read(path, { inFull: true })).numbered(number);
  const problems = run.problems.map(({ message }) => message);
  return checked(sideOf(title, run.processes, problems));
}

/** A run that is followed keeps too little, so its folder or its socket is read again. */
export async function readSideOf(title: string, run: RunSource): Promise<Side> {
  const { attachTo } = run;
  if ("runDir" in attachTo) return readSide(title, attachTo.runDir, attachTo.run);
  const processes: ProcessState[] = [];
  for (const known of run.processes) {
    const process = new ProcessState(known.id, new FullRecord());
    const client = await run.connect(known);
    await client.subscribe(0, (event) => process.apply(event)).finally(() => client.close());
    processes.push(process);
  }
  return checked(sideOf(title, processes));
}

function checked(side: Side): Side {
  if (side.lanes.size > 0) return side;
  throw new Failure("no-record", `${side.title} has no trainer's record. Choose another run.`);
}
