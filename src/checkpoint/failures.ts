// The refusals that several readers share.
import { Failure } from "../failure";
import { counted } from "../protocol/format";
import type { ByteSource } from "./source";

const WAIT =
  "If it is still being written or copied, wait. Otherwise copy it again, or use an earlier checkpoint.";

export function truncated({ name, size }: ByteSource, needed: string): Failure {
  return new Failure(
    "truncated",
    `${name} is cut short: it has ${counted(size, "byte")} and needs ${needed}. ${WAIT}`,
  );
}

export function unfinished(code: string, name: string, defect: string): Failure {
  return new Failure(code, `${name} is incomplete: ${defect}. ${WAIT}`);
}

export function damaged(code: string, name: string, defect: string): Failure {
  return new Failure(
    code,
    `${name} is damaged: ${defect}. Save or copy it again, or use an earlier checkpoint.`,
  );
}

export function overLimit(name: string, limit: number, what: string): Failure {
  return new Failure(
    "limit-exceeded",
    `${name} has more than ${limit.toLocaleString("en-US")} ${what}, which is far beyond any real model. If it is not damaged, save its tensors apart from the rest.`,
  );
}

const UNFINISHED_CODES = new Set([
  "empty-file",
  "truncated",
  "missing-shard",
  "missing-metadata",
  "missing-index",
  "no-checkpoint",
]);

/** Whether a save that is still going on fails in this way. */
export function mayBeUnfinished(code: string): boolean {
  return UNFINISHED_CODES.has(code);
}
