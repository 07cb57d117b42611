// What a comparison comes to, in words.
import { counted, formatShare, shortDtype } from "../../protocol/format";
import { naming } from "../audit/finding";
import type { Side, TensorDiff } from "./rows";

export interface DiffSummary {
  /** B is exactly A rounded to this dtype: every tensor that they share, and every value. */
  roundedTo?: string;
  /** A sentence each. Those of `nonFinite` come first. */
  verdicts: string[];
  /** The NaN and Inf of each side, worst first. */
  nonFinite: { side: "A" | "B"; severity: "error" | "info"; message: string }[];
}

export interface Rounding {
  dtype: string;
  /** How many floating-point tensors were left unrounded. */
  kept: number;
}

/** `moved` are the weights that training changed. */
export function summarize(rows: TensorDiff[], moved: TensorDiff[], rounding?: Rounding) {
  const nonFinite = nonFiniteIn(rows);
  const isSpoiled = nonFinite.some(({ severity }) => severity === "error");
  const verdicts = [
    ...nonFinite.map(({ message }) => message),
    headline(rows, rounding, isSpoiled),
    ...remarksOn(rows),
    ...describeMovement(moved),
  ];
  const roundedTo = rounding?.kept === 0 ? rounding.dtype : undefined;
  return { roundedTo, verdicts, nonFinite } satisfies DiffSummary;
}

/** "NaN", "Inf" or "NaN and Inf". */
export function kindsOf(sides: (Side | undefined)[]): string {
  const has = (key: "nan" | "inf") => sides.some((side) => side?.nonFinite?.[key]);
  return [has("nan") && "NaN", has("inf") && "Inf"].filter(Boolean).join(" and ");
}

function nonFiniteIn(rows: TensorDiff[]): DiffSummary["nonFinite"] {
  const notes = { error: "", info: " That may be meant, as in a mask or a record of losses." };
  return (["error", "info"] as const).flatMap((severity) =>
    (["a", "b"] as const).flatMap((key) => {
      const sides = rows.flatMap((row) =>
        row[key]?.nonFinite?.severity === severity && !row.tiedTo ? row[key] : [],
      );
      if (sides.length === 0) return [];
      const counts = (["nan", "inf"] as const).flatMap((kind) => {
        const total = sides.reduce((sum, it) => sum + (it.nonFinite?.[kind] ?? 0), 0);
        const noun = kind === "nan" ? "NaN" : "Inf";
        return total > 0 ? counted(total, noun, noun) : [];
      });
      const side = key === "a" ? "A" : "B";
      const message = `${side} holds ${counts.join(" and ")}, in ${naming(sides)}.${notes[severity]}`;
      return { side, severity, message };
    }),
  );
}

function headline(rows: TensorDiff[], rounding: Rounding | undefined, isSpoiled: boolean): string {
  const shared = rows.filter((row) => row.a && row.b);
  const compared = shared.filter((row) => row.changed !== undefined);
  if (shared.length === 0) return "A and B have no tensor in common.";
  if (compared.length === 0) return "No tensor that A and B share could be compared.";

  const isPartial = compared.length < shared.length;
  const lacksSome = rows.some(({ status }) => status === "removed" || status === "added");
  const which = isPartial ? "could be compared" : "they share";
  const scope = isPartial || lacksSome ? `In the tensors that ${which}, ` : "";
  if (rounding) {
    const exception =
      rounding.kept > 0 ? `, but for ${counted(rounding.kept, "tensor")} left unrounded` : "";
    return `${scope}B is exactly A rounded to ${shortDtype(rounding.dtype)}${exception}.`;
  }
  const changed = compared.filter((row) => row.changed).length.toLocaleString("en-US");
  if (changed !== "0") {
    const noun = isPartial ? "compared tensor" : "shared tensor";
    return `Values differ in ${changed} of ${counted(compared.length, noun)}.`;
  }
  const isAlsoShared = isSpoiled && compared.some((row) => row.a?.nonFinite?.severity === "error");
  return isAlsoShared
    ? `${scope}A and B are spoiled in the same places, and their finite values are equal.`
    : `${scope}A and B hold the same values.`;
}

function remarksOn(rows: TensorDiff[]): string[] {
  const having = (status: TensorDiff["status"]) => rows.filter((row) => row.status === status);
  const about = (some: TensorDiff[], say: (names: string, first: TensorDiff) => string) =>
    some[0] ? [say(naming(some), some[0])] : [];
  const shared = rows.filter((row) => row.a && row.b);
  const skipped = having("not-compared");
  const storedName = (side?: Side) => (side?.parts ? undefined : side?.name);
  return [
    ...about(
      rows.filter((row) => row.newNonFinite && !row.b?.nonFinite),
      (names) => `B has new infinities in ${names}.`,
    ),
    ...[...new Set(skipped.map(({ reason }) => reason))].slice(0, 3).flatMap((reason) =>
      about(
        skipped.filter((row) => row.reason === reason),
        (names) => `Not compared: ${names}, because ${reason}.`,
      ),
    ),
    ...about(having("removed"), (names) => `B lacks ${names}.`),
    ...about(having("added"), (names) => `Only B has ${names}.`),
    ...about(having("shape-changed"), (names) => `The shape changed for ${names}.`),
    ...about(
      shared.filter((row) => row.a?.dtype !== row.b?.dtype),
      (names) => `The dtype changed for ${names}.`,
    ),
    ...about(
      rows.filter((row) => row.scaled),
      (names) => `Quantized weights were compared by their real values: ${names}.`,
    ),
    ...about(
      rows.filter((row) => row.neverMoved),
      (names) =>
        `Never moved: ${names}. Unless frozen, such weights get no gradient, or updates too small for their dtype.`,
    ),
    ...about(
      having("tied"),
      (names, { a }) => `Tied weights are saved once in ${a ? "B" : "A"}, without ${names}.`,
    ),
    ...about(
      shared.filter(({ a, b }) => storedName(a) && storedName(b) && a?.name !== b?.name),
      (_, { a, b }) =>
        `Tensors were paired under different names, as "${a?.name}" with "${b?.name}".`,
    ),
  ];
}

/** Between two steps of a run every weight differs, and what matters is by how much. */
function describeMovement(weights: TensorDiff[]): string[] {
  const ranked = weights
    .flatMap(({ name, relativeError: share }) => (share && share < Infinity ? { name, share } : []))
    .sort((a, b) => b.share - a.share);
  const [most, median] = [ranked[0], ranked[ranked.length >> 1]];
  if (!most || !median || ranked.length < 3) return [];
  return [
    `The median weight that changed moved by ${formatShare(median.share)} of its norm. "${most.name}" moved most, by ${formatShare(most.share)}.`,
  ];
}
