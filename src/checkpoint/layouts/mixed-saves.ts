// Files of two saves in one folder, as their times or the steps that they name show it.
import { type AuditFinding, finding } from "../audit/finding";
import type { ByteSource } from "../source";

export const OTHER_SAVE = "Put back this save's own file, or resume from another checkpoint.";

const MIN_GAP_MS = 60_000;
/** A slow copy or download. It could explain any shorter gap. */
const BYTES_PER_MS = 10_000;

/** Whether `file` was written so long after `other` that one copy did not write both. */
function isLater(file: ByteSource, other: ByteSource, bytes: number): boolean {
  const gap = (file.modified ?? NaN) - (other.modified ?? NaN);
  return gap > MIN_GAP_MS + bytes / BYTES_PER_MS;
}

/**
 * A save writes its shards in order, and then the index. If it stops, the first shards are newer
 * than the index and the rest are not. A download leaves its files in no such order.
 */
export function halfReplaced(index: ByteSource, shards: ByteSource[]): AuditFinding[] {
  const timeOf = (file?: ByteSource) => file?.modified ?? NaN;
  const count = shards.findIndex((shard) => timeOf(shard) <= timeOf(index));
  const [fresh, stale] = [shards.slice(0, count), shards.slice(count)];
  const [first, firstStale] = [fresh[0], stale[0]];
  if (count < 1 || !first || !firstStale || !isLater(first, index, first.size)) return [];
  const isInOrder = fresh.every((shard, at) => at === 0 || timeOf(fresh[at - 1]) <= timeOf(shard));
  if (!isInOrder || stale.some((shard) => timeOf(shard) > timeOf(index))) return [];
  return [
    mixed(
      `${first.name} was written long after ${firstStale.name} and ${index.name}, as when a save over an earlier one stops part way. The model would load with layers from both.`,
      "Wait if it is still being written, or else resume from another checkpoint. If you know that the shards belong together, touch the index.",
    ),
  ];
}

/** `from_pretrained` prefers a single file to an index, and a sharded save does not delete it. */
export function shadowedShards(single: ByteSource, index: ByteSource, size: number) {
  if (!isLater(index, single, size)) return [];
  return [
    mixed(
      `${single.name} is older than ${index.name}, yet from_pretrained would load it in place of the shards.`,
      `If the shards are the save that you want, move ${single.name} out of the folder.`,
    ),
  ];
}

/** Each file comes with the step that it names, if it names one. */
export function differentSteps(files: [name: string, step: number | undefined][]): AuditFinding[] {
  const [first, ...others] = files.filter(([, step]) => step !== undefined);
  const odd = others.find(([, step]) => step !== first?.[1]);
  if (!first || !odd) return [];
  return [
    mixed(`${first[0]} is of step ${first[1]}, but ${odd[0]} is of step ${odd[1]}.`, OTHER_SAVE),
  ];
}

export function mixed(message: string, fix: string): AuditFinding {
  return finding({ kind: "mixed-saves", severity: "warning", message, fix });
}
