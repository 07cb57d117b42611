import { DTYPES } from "../../numeric/dtypes";
import type { Kernels } from "../../numeric/kernels";
import { elementCount, type Progress, type Tensor } from "../../numeric/tensor";
import { asReal, pairedChunks } from "../../numeric/values";
import { compareBytes } from "./bytes";
import { Grid } from "./grid";

/** The errors cover the places where both values are finite. */
export interface Errors {
  count: number;
  /** Values that differ. NaN equals NaN, and -0 equals 0. */
  changed: number;
  /** NaN or Inf in B where A is finite. */
  newNonFinite: number;
  maxAbsError: number;
  /** ‖B − A‖ / ‖A‖. */
  relativeError: number;
  /** In steps of `ulpDtype`, the coarser of the two dtypes. Integers have none. */
  maxUlps?: number;
  meanUlps?: number;
  ulpDtype?: string;
}

export interface Comparison extends Errors {
  /** "dtype-changed" has the same values in another dtype. */
  status: "same" | "dtype-changed" | "rounded" | "changed";
  /** With "rounded": B is exactly A rounded to this, ties to even. */
  roundedTo?: string;
  /** Whether either holds NaN or Inf. Undefined if that was not looked at. */
  nonFinite?: boolean;
}

/** For two tensors of one shape. */
export function compareTensors(
  kernels: Kernels,
  before: Tensor,
  after: Tensor,
  progress?: Progress,
): Comparison {
  const [a, b] = [asReal(before), asReal(after)];
  const grids = [a, b].flatMap(({ dtype }) => Grid.of(dtype) ?? []);
  const [grid] = grids.sort((x, y) => x.mantissaBits - y.mantissaBits);
  const count = elementCount(a.shape);
  const tally = new Tally(grid, roundingTargets(a, b));
  const isSameDtype = before.dtype === after.dtype;
  const bytes = isSameDtype ? compareBytes(a, b, progress) : undefined;
  const isIdentical = bytes?.isSame;
  if (count !== elementCount(b.shape)) tally.changed = count;
  else if (!isIdentical)
    for (const [x, y] of pairedChunks(kernels, a, b, progress)) tally.add(x, y);
  // 64-bit integers can differ in digits that a float drops.
  const isWideInteger = a.dtype.kind === "integer" && a.dtype.bits === 64;
  if (isSameDtype && !isIdentical && isWideInteger) tally.changed ||= 1;

  const { changed, newNonFinite, maxAbsError, maxUlps } = tally;
  const roundedTo =
    changed > 0 && count === elementCount(b.shape) ? tally.targets[0]?.name : undefined;
  return {
    status: roundedTo
      ? "rounded"
      : changed > 0
        ? "changed"
        : isSameDtype
          ? "same"
          : "dtype-changed",
    roundedTo,
    nonFinite:
      isIdentical || count !== elementCount(b.shape) ? bytes?.nonFinite : tally.skipped > 0,
    count,
    changed,
    newNonFinite,
    maxAbsError,
    relativeError: tally.noise && Math.sqrt(tally.noise / tally.energy),
    ...(grid && {
      maxUlps,
      meanUlps: tally.ulps && tally.ulps / (count - tally.skipped),
      ulpDtype: grid.name,
    }),
  };
}

/** B's own dtype; and a wide B may hold values that were rounded in place. */
function roundingTargets(a: Tensor, b: Tensor): Grid[] {
  if (a.dtype.kind !== "float" || b.dtype.kind !== "float") return [];
  const inPlace = b.dtype.bits >= 32 ? [DTYPES.bfloat16, DTYPES.float16] : [];
  const own = a.dtype !== b.dtype && b.dtype !== DTYPES.float64 ? [b.dtype] : [];
  return [...inPlace, ...own].flatMap((dtype) => Grid.of(dtype) ?? []);
}

class Tally {
  changed = 0;
  newNonFinite = 0;
  skipped = 0;
  maxAbsError = 0;
  maxUlps = 0;
  ulps = 0;
  noise = 0;
  energy = 0;

  constructor(
    private readonly grid: Grid | undefined,
    /** The formats whose rounding explains every value so far. */
    public targets: Grid[],
  ) {}

  add(as: Float64Array, bs: Float64Array): void {
    this.targets = this.targets.filter((target) =>
      as.every((a, i) => target.roundsTo(a, bs[i] as number)),
    );
    for (let i = 0; i < as.length; i++) {
      const a = as[i] as number;
      const b = bs[i] as number;
      if (!(Number.isFinite(a) && Number.isFinite(b))) {
        this.skipped++;
        if (!Object.is(a, b)) this.changed++;
        if (Number.isFinite(a)) this.newNonFinite++;
        continue;
      }
      this.energy += a * a;
      if (a === b) continue;
      const error = Math.abs(b - a);
      const ulps = this.grid ? this.grid.ulps(a, b) : 0;
      this.changed++;
      this.noise += error * error;
      this.ulps += ulps;
      if (error > this.maxAbsError) this.maxAbsError = error;
      if (ulps > this.maxUlps) this.maxUlps = ulps;
    }
  }
}
