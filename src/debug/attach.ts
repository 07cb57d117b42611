import { Failure } from "../failure";
import { RunFolder } from "../node/run/folder";
import { statusOfRun } from "../node/run/source";
import type { AttachPlan } from "./configuration";
import type { Job } from "./job";
import type { RunRecord } from "./recorded-run";

/** Attaches `job` to a live run. Where the run is over, resolves to its record instead. */
export async function attachOrRead(job: Job, plan: AttachPlan): Promise<RunRecord | undefined> {
  const { target, record, run, reconnectSeconds } = plan;
  if ("url" in target) return void (await job.attach(target, reconnectSeconds));
  if (record || run !== undefined) return (await RunFolder.read(target.runDir)).numbered(run);

  let failure: unknown;
  try {
    if (await job.attach(target, reconnectSeconds)) return undefined;
  } catch (error) {
    failure = error;
  }
  const folder = await RunFolder.read(target.runDir).catch((error) => {
    throw failure ?? error;
  });
  if (["finished", "killed"].includes(statusOfRun(folder))) return folder;
  throw (
    failure ??
    new Failure(
      "no-endpoint",
      `${target.runDir} has no endpoint file, so no trainer of this run is listening. Its record can still be read: set "record": true.`,
    )
  );
}
