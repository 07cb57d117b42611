// Finds tied weights: names that one checkpoint lists, and the other saves once under another name.
import type { Kernels } from "../../numeric/kernels";
import { chunksOf } from "../../numeric/values";
import type { Checkpoint } from "../checkpoint";
import { IN_MEMORY_FORMAT } from "../remote";
import { haveSameBytes } from "./bytes";
import type { Entry } from "./entries";
import { isWeight } from "./unlearned";

/** These start out equal to the model's weights, and are not tied to them. */
const COPY = /(^|[._])(ema|teacher|target|shadow|averaged|swa|master|ref|reference)([._]|$)/i;
/** More than this many of one shape are the blocks of a model, and too slow to try in pairs. */
const MOST_TRIED = 64;

const kindOf = ({ stored }: Entry) => `${stored.dtype.name} ${stored.shape}`;
const withoutNumbers = ({ name }: Entry) => name.replace(/\d+/g, "");

/**
 * Maps each of `alone`, which the other checkpoint lacks, to the entry of `candidates` that is the
 * same tensor. Both lists are of `checkpoint`.
 */
export function findTies(
  kernels: Kernels,
  checkpoint: Checkpoint,
  alone: Entry[],
  candidates: Entry[],
): Map<Entry, Entry> {
  const ties = new Map<Entry, Entry>();
  const weights = alone.filter(isWeight);
  if (weights.length === 0) return ties;
  const byStorage = new Map(candidates.map((it) => [`${kindOf(it)} ${it.stored.storage}`, it]));
  const byKind = new Map<string, Entry[]>();
  for (const entry of candidates.filter(isWeight)) {
    const alike = byKind.get(kindOf(entry)) ?? [];
    if (alike.length < MOST_TRIED) alike.push(entry);
    byKind.set(kindOf(entry), alike);
  }

  function twinOf(entry: Entry): Entry | undefined {
    const { storage } = entry.stored;
    const shared = storage && byStorage.get(`${kindOf(entry)} ${storage}`);
    // A running trainer knows what is tied, and its values may change between two reads.
    if (checkpoint.format === IN_MEMORY_FORMAT) return shared || undefined;
    if (shared && areEqual(entry, shared)) return shared;
    if (COPY.test(entry.name)) return undefined;
    // Fresh biases and norms are all alike, and so are blocks that were cloned from one.
    const hasTiedWeight = tiedNames.has(entry.name.replace(/bias$/, "weight"));
    const twin = byKind
      .get(kindOf(entry))
      ?.find((it) => withoutNumbers(it) !== withoutNumbers(entry) && areEqual(entry, it));
    return twin && (hasTiedWeight || !isUniform(kernels, entry)) ? twin : undefined;
  }

  const tiedNames = new Set<string>();
  const isBias = ({ name }: Entry) => Number(name.endsWith("bias"));
  for (const entry of weights.toSorted((a, b) => isBias(a) - isBias(b))) {
    const twin = twinOf(entry);
    if (!twin) continue;
    ties.set(entry, twin);
    tiedNames.add(entry.name);
  }
  return ties;
}

function areEqual({ values: a }: Entry, { values: b }: Entry): boolean {
  return a !== undefined && b !== undefined && haveSameBytes(a, b);
}

function isUniform(kernels: Kernels, { values: tensor }: Entry): boolean {
  let first: number | undefined;
  for (const { values } of tensor ? chunksOf(kernels, tensor) : []) {
    first ??= values[0];
    if (values.some((it) => !Object.is(it, first))) return false;
  }
  return true;
}
