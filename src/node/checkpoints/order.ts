import { inOrderOfSaving } from "../../checkpoint/audit/series";
import { sortedNames } from "../../checkpoint/order";
import { runJob } from "../tensors/run-job";
import type { WorkOptions } from "./scan";
import { stampOf } from "./stamp";

/** Whether the checkpoint at `path` was saved before the one at `other`. */
export async function isOlder(path: string, other: string, options: WorkOptions): Promise<boolean> {
  const both = await Promise.all(
    sortedNames([path, other]).map(async (it) => ({
      path: it,
      // Whatever keeps it from being read is told by the reading that follows.
      step: await runJob("step", { path: it }, options).catch(() => undefined),
      modified: (await stampOf(it))?.modified ?? 0,
    })),
  );
  return inOrderOfSaving(both)[0]?.path === path;
}
