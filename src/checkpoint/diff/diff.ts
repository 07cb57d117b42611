import type { Kernels } from "../../numeric/kernels";
import { byteLength, type Progress, stage, type Tensor } from "../../numeric/tensor";
import { chunksOf } from "../../numeric/values";
import type { Checkpoint } from "../checkpoint";
import { sortedByName } from "../order";
import { type Entry, entriesOf } from "./entries";
import { Grid } from "./grid";
import { matchNames } from "./match";
import { compareEntries, sideOf, type TensorDiff } from "./rows";
import { findTies } from "./ties";
import { isConstant, isLearned, isWeight } from "./unlearned";
import { type DiffSummary, type Rounding, summarize } from "./verdicts";

export type { DiffSummary, TensorDiff };

export function diffCheckpoints(
  kernels: Kernels,
  a: Checkpoint,
  b: Checkpoint,
  progress: Progress,
): { tensors: TensorDiff[]; summary: DiffSummary } {
  const [inA, inB] = [entriesOf(kernels, a), entriesOf(kernels, b)];
  const pairs = matchNames(inA, inB);
  const matched = new Set(pairs.values());
  const [onlyA, onlyB] = [inA.filter((it) => !pairs.has(it)), inB.filter((it) => !matched.has(it))];
  // Each may have saved a tied weight under a different one of its names.
  for (const [before, after] of matchByAlias(a, onlyA, b, onlyB)) {
    pairs.set(before, after);
    matched.add(after);
  }

  const total = [...inA, ...onlyB].reduce((sum, it) => sum + byteLength(it.stored), 1);
  let done = 0;
  const stageOf = ({ stored }: Entry) => {
    const from = done;
    done += byteLength(stored) / total;
    return stage(progress, from, done);
  };

  const shared = new Map<Entry, TensorDiff>();
  for (const [before, after] of pairs)
    shared.set(before, compareEntries(kernels, before, after, stageOf(before)));
  const moved = [...shared].filter(([entry, row]) => wasTrained(row) && isWeight(entry));
  if (moved.length > 0) {
    for (const [entry, row] of shared) {
      const isStuck = row.status === "same" && !row.a?.nonFinite && !row.scaled;
      if (isStuck && isLearned(entry)) row.neverMoved = true;
    }
  }

  function unpaired(side: "a" | "b", checkpoint: Checkpoint, all: Entry[], paired: Set<Entry>) {
    const alone = all.filter((it) => !paired.has(it));
    const ties = findTies(kernels, checkpoint, alone, [...paired]);
    return alone.map((entry): TensorDiff => {
      const row = { name: entry.name, [side]: sideOf(kernels, entry) };
      stageOf(entry)(1);
      const twin = ties.get(entry);
      if (twin) return { ...row, status: "tied", tiedTo: twin.name };
      if (isConstant(entry)) return { ...row, status: "constant" };
      return { ...row, status: side === "a" ? "removed" : "added" };
    });
  }
  const rows = [
    ...shared.values(),
    ...unpaired("a", a, onlyA, new Set(pairs.keys())),
    ...unpaired("b", b, onlyB, matched),
  ];
  const tensors = sortedByName(rows, ({ name }) => name);
  const summary = summarize(
    tensors,
    moved.map(([, row]) => row),
    roundingOf(kernels, shared),
  );
  return { tensors, summary };
}

/** safetensors' `save_model` notes each name that it left out, with the name that it kept. */
function matchByAlias(a: Checkpoint, onlyA: Entry[], b: Checkpoint, onlyB: Entry[]) {
  const byName = (entries: Entry[]) => new Map(entries.map((it) => [it.name, it]));
  const [namesA, namesB] = [byName(onlyA), byName(onlyB)];
  const aliases = [...b.metadata, ...[...a.metadata].map(([left, kept]) => [kept, left] as const)];
  const pairs: [Entry, Entry][] = [];
  for (const [nameA, nameB] of aliases) {
    const [before, after] = [namesA.get(nameA), namesB.get(nameB)];
    if (!before || !after) continue;
    pairs.push([before, after]);
    namesA.delete(nameA);
    namesB.delete(nameB);
  }
  return pairs;
}

/** Quantizing or casting changes values too, and leaves some weights as they were. */
function wasTrained({ status, a, b, changed = 0, newNonFinite = 0 }: TensorDiff): boolean {
  const isRecast = a?.dtype !== b?.dtype || a?.parts?.length !== b?.parts?.length;
  return status === "changed" && !isRecast && changed > newNonFinite && !a?.nonFinite;
}

/** The dtype whose rounding explains every difference, and how many floats were left unrounded. */
function roundingOf(kernels: Kernels, shared: Map<Entry, TensorDiff>): Rounding | undefined {
  const rows = [...shared.values()];
  if (rows.some(({ status }) => ["changed", "shape-changed", "not-compared"].includes(status)))
    return undefined;
  const [dtype, ...others] = new Set(rows.flatMap((row) => row.roundedTo ?? []));
  const grid = dtype !== undefined && others.length === 0 && Grid.of({ name: dtype });
  if (!grid) return undefined;
  const isOnGrid = (tensor: Tensor) => {
    for (const { values } of chunksOf(kernels, tensor))
      if (!values.every((it) => grid.roundsTo(it, it))) return false;
    return true;
  };
  const kept = [...shared].filter(
    ([{ values }, { changed }]) =>
      changed === 0 && values?.dtype.kind === "float" && !isOnGrid(values),
  );
  return { dtype: grid.name, kept: kept.length };
}
