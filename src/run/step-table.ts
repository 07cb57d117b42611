// When each recorded step happened. A rollback repeats step numbers, so rows are in order of time.
import type { EventOf } from "../protocol/events";

/**
 * A thinned record has fewer steps than this, but a socket sends every one for as long as the run
 * lasts. Then the latest third stay, and the older ones make do with another third.
 */
export const MOST_STEPS_HELD = 300_000;
/** Clocks are aligned by the first steps, and the first good one is among them. */
const FIRST_STEPS = 64;

export class StepTable {
  // Columns, since arrays of nothing but numbers are stored unboxed.
  readonly steps: number[] = [];
  /** Unix seconds on the trainer's clock, just before the update. */
  readonly times: number[] = [];
  /** NaN where it was not measured. */
  readonly loss: number[] = [];
  readonly lossScale: number[] = [];
  /** The rows whose step was skipped, and those with a loss or a gradient that was not finite. */
  readonly skipped = new Set<number>();
  readonly nonFinite = new Set<number>();

  private limit = MOST_STEPS_HELD;

  get length(): number {
    return this.steps.length;
  }

  /** A step's later optimizers add only to what is wrong with it. */
  add(event: EventOf<"step">, isNonFinite: boolean): void {
    if (event.optimizer === 0 || this.steps.at(-1) !== event.step) {
      this.steps.push(event.step);
      this.times.push(event.time);
      this.loss.push(event.loss ?? NaN);
      this.lossScale.push(event.lossScale ?? NaN);
    }
    if (event.skipped) this.skipped.add(this.length - 1);
    if (isNonFinite) this.nonFinite.add(this.length - 1);
    if (this.length > this.limit) this.forgetDetail();
  }

  /** For a step that is told late. One that is there already gets no second row. */
  insert(event: EventOf<"step">, isNonFinite: boolean): void {
    let row = this.rowAt(event.time);
    while (this.times[row] === event.time && (this.steps[row] as number) < event.step) row++;
    if (this.steps[row - 1] === event.step) row--;
    else if (this.steps[row] !== event.step) {
      for (const rows of [this.skipped, this.nonFinite]) {
        for (let at = this.length - 1; at >= row; at--) if (rows.delete(at)) rows.add(at + 1);
      }
      this.steps.splice(row, 0, event.step);
      this.times.splice(row, 0, event.time);
      this.loss.splice(row, 0, event.loss ?? NaN);
      this.lossScale.splice(row, 0, event.lossScale ?? NaN);
    }
    if (event.skipped) this.skipped.add(row);
    if (isNonFinite) this.nonFinite.add(row);
  }

  /** Of the step's latest occurrence. */
  timeOf(step: number): number | undefined {
    return this.times[this.steps.lastIndexOf(step)];
  }

  /** The first row at or after `time`, or the length if there is none. */
  rowAt(time: number): number {
    return firstFrom(this.times, time);
  }

  /** The first step at or after `time` that moved the weights and left them finite. */
  firstGoodStep(time = -Infinity): { step: number; time: number } | undefined {
    let row = this.rowAt(time);
    while (this.skipped.has(row) || this.nonFinite.has(row)) row++;
    const step = this.steps[row];
    return step === undefined ? undefined : { step, time: this.times[row] as number };
  }

  /** When the steps from `step` on began, in the stretch of training that ran up to `time`. */
  beganAt(step: number, time: number): number | undefined {
    const end = this.rowAt(time);
    let row = end;
    while (row > 0 && (this.steps[row - 1] as number) >= step) row--;
    if (row === end) return undefined;
    const [after, until] = [this.steps[row] as number, this.times[row] as number];
    const [before = step, since = until] = [this.steps[row - 1], this.times[row - 1]];
    // The step itself may have been thinned out.
    return after === step ? until : until - ((until - since) * (after - step)) / (after - before);
  }

  /** Old rows stay at even distances, and where a rollback or a skip begins or ends. */
  private forgetDetail(): void {
    const { steps, skipped, nonFinite } = this;
    const third = MOST_STEPS_HELD / 3;
    const old = this.length - third;
    let trained = 0;
    for (let row = 1; row < old; row++) {
      trained += Math.max(0, (steps[row] as number) - (steps[row - 1] as number));
    }
    const span = Math.ceil(trained / third);
    const edges = new Set([skipped, nonFinite].flatMap((rows) => edgesOf(rows)));
    const kept: number[] = [];
    for (let row = 0; row < steps.length; row++) {
      const [before, step] = [steps[row - 1] as number, steps[row] as number];
      const isJump = step < before || step > (steps[row + 1] as number);
      const opensSpan = Math.floor(step / span) !== Math.floor(before / span);
      if (row < FIRST_STEPS || row >= old || opensSpan || isJump || edges.has(row)) kept.push(row);
    }
    for (const rows of [skipped, nonFinite]) {
      const moved = [...rows].filter((row) => kept[firstFrom(kept, row)] === row);
      rows.clear();
      for (const row of moved) rows.add(firstFrom(kept, row));
    }
    for (const column of [steps, this.times, this.loss, this.lossScale]) {
      for (let row = 0; row < kept.length; row++)
        column[row] = column[kept[row] as number] as number;
      column.length = kept.length;
    }
    this.limit = Math.max(MOST_STEPS_HELD, 1.25 * kept.length);
  }
}

/** The first row of each run of `rows`, and the row after it. */
function edgesOf(rows: Set<number>): number[] {
  return [...rows].flatMap((row) =>
    [row, row + 1].filter((it) => rows.has(it) !== rows.has(it - 1)),
  );
}

/** The index of the first of the ascending `times` that is at or after `time`, or their number. */
export function firstFrom(times: readonly number[], time: number): number {
  let [low, high] = [0, times.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if ((times[middle] as number) < time) low = middle + 1;
    else high = middle;
  }
  return low;
}
