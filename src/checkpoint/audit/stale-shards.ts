// A shard of another save, where the files' contents show it.
import { Failure } from "../../failure";
import { DTYPES } from "../../numeric/dtypes";
import type { Shard } from "../checkpoint";
import { haveSameBytes } from "../diff/bytes";
import { differentSteps, mixed, OTHER_SAVE } from "../layouts/mixed-saves";
import { roleOf } from "../roles";
import type { ByteSource } from "../source";
import { countIn } from "../step";
import type { AuditFinding } from "./finding";
import type { Rule, Subject } from "./subject";

const COUNTER = /^(.*state)\..+\.step$/;
const MOMENT = /(^|\.)(exp_avg|momentum_buffer|square_avg)$/;

export const staleShards: Rule = (subject) => {
  const { shards = [] } = subject.checkpoint;
  if (shards.length < 2) return [];
  const counted = byCounters(shards);
  return counted.length > 0 ? counted : byEarlierSave(subject, shards);
};

/**
 * An optimizer counts steps for each parameter, and a rarely used one falls behind. But those
 * do not fill a file of their own.
 */
function byCounters(shards: Shard[]): AuditFinding[] {
  const optimizers = new Map<string, { file: string; steps: number[] }[]>();
  for (const { file, parts } of shards) {
    const own = new Map<string, number[]>();
    for (const { tensor } of parts) {
      const optimizer = COUNTER.exec(tensor.name)?.[1];
      const step = optimizer === undefined ? undefined : countIn(tensor);
      if (optimizer === undefined || step === undefined) continue;
      if (!own.get(optimizer)?.push(step)) own.set(optimizer, [step]);
    }
    for (const [optimizer, steps] of own) {
      if (steps.length < 2) continue;
      optimizers.set(optimizer, [...(optimizers.get(optimizer) ?? []), { file: file.name, steps }]);
    }
  }
  const latest = (steps: number[]) => steps.reduce((a, b) => Math.max(a, b));
  return [...optimizers.values()]
    .flatMap((files) => differentSteps(files.map(({ file, steps }) => [file, latest(steps)])))
    .slice(0, 1);
}

/** Frozen layers repeat from save to save, so the optimizer must show that the shard is trained. */
function byEarlierSave({ tensors }: Subject, shards: Shard[]): AuditFinding[] {
  let [weights, trained] = [0, 0];
  for (const { name, role, statistics } of tensors) {
    if (role === "weight") weights += statistics.count;
    else if (MOMENT.test(name)) trained += statistics.count - statistics.zeros;
  }
  const isTrained = ({ parts }: Shard) => {
    if (parts.some(({ tensor }) => MOMENT.test(tensor.name))) return trained > 0;
    // A norm's weights may stand still in 16 bits.
    const own = parts.filter(
      ({ tensor }) => tensor.shape.length > 1 && roleOf(tensor) === "weight",
    );
    const values = own.reduce((sum, part) => sum + part.values, 0);
    return values > 0 && trained > weights - values / 2;
  };
  const stale = shards.find((shard) => isTrained(shard) && repeatsEarlier(shard) === true);
  // The same state may be saved twice, as at the end of a run.
  if (!stale || !shards.some((shard) => repeatsEarlier(shard) === false)) return [];
  const message = `${stale.file.name} has the same bytes as in ${stale.earlier()?.save}, though the optimizer trains what it holds and other shards have changed.`;
  return [mixed(message, OTHER_SAVE)];
}

/** Undefined if there is no earlier file to compare it with. */
function repeatsEarlier({ file, earlier }: Shard): boolean | undefined {
  const asBytes = ({ name, size, readInto }: ByteSource) => {
    return { name, dtype: DTYPES.uint8, shape: [size], readInto };
  };
  try {
    const before = earlier();
    return before && haveSameBytes(asBytes(file), asBytes(before.file));
  } catch (error) {
    // That save may be deleted just now to make room.
    if (error instanceof Failure) return undefined;
    throw error;
  }
}
