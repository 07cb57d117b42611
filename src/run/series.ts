// One number a step, for runs of millions of steps.

/** Points in step order. `null` breaks the line where the values were not finite. */
export interface Line {
  steps: number[];
  values: (number | null)[];
}

/** The steps from `first` to `last`, both included. */
export interface StepRange {
  first: number;
  last: number;
}

/** A line is drawn in some hundreds of spans, so a long run's older points need not all be held. */
export const MOST_POINTS = 12_000;

export class Series {
  // Arrays of nothing but numbers are stored unboxed, at 8 bytes a value.
  private readonly steps: number[] = [];
  private readonly values: number[] = [];
  // A run that rolls back to a checkpoint repeats steps, so these need not be the two ends.
  private lowestStep = Infinity;
  private highestStep = -Infinity;
  private limit = MOST_POINTS;

  /** Undefined, a value that was not measured, is left out. */
  add(step: number, value: number | undefined): void {
    if (value === undefined) return;
    this.steps.push(step);
    this.values.push(value);
    this.lowestStep = Math.min(this.lowestStep, step);
    this.highestStep = Math.max(this.highestStep, step);
    if (this.steps.length > this.limit) this.forgetDetail();
  }

  /** For a step that is told late, and so must not become the latest. */
  addEarlier(step: number, value: number | undefined): void {
    const [lastStep, lastValue] = [this.steps.pop(), this.values.pop()];
    this.add(step, value);
    if (lastStep !== undefined) this.add(lastStep, lastValue);
  }

  get latest(): number | undefined {
    return this.values.at(-1);
  }

  /**
   * At most two points for each of `buckets` equal spans of steps: its lowest and its highest.
   * Unlike averaging or sampling, that keeps every spike.
   */
  thinned(buckets: number): Line {
    const width = Math.max(1, Math.ceil((this.highestStep - this.lowestStep + 1) / buckets));
    const spans: (Span | undefined)[] = [];
    this.values.forEach((value, index) => {
      const step = this.steps[index] as number;
      const at = Math.floor((step - this.lowestStep) / width);
      spans[at] = widen(spans[at] ?? { step }, step, value);
    });

    const points = spans.flatMap((span) => (span ? pointsOf(span) : []));
    return { steps: points.map(({ step }) => step), values: points.map(({ value }) => value) };
  }

  /** Of old points, the extremes stay, and those on a stride, which every rank's shard then has. */
  private forgetDetail(): void {
    const { steps, values } = this;
    const old = steps.length - MOST_POINTS / 6;
    const spans = MOST_POINTS / 10;
    const stride = 2 ** Math.ceil(Math.log2((this.highestStep - this.lowestStep + 1) / spans));
    const extremes = new Set(this.thinned(spans).steps);
    let kept = 0;
    for (let row = 0; row < steps.length; row++) {
      const step = steps[row] as number;
      if (row < old && step % stride !== 0 && !extremes.has(step)) continue;
      steps[kept] = step;
      values[kept++] = values[row] as number;
    }
    steps.length = values.length = kept;
    // Steps that were made many times over stay as often.
    this.limit = Math.max(MOST_POINTS, 2 * kept);
  }
}

interface Point {
  step: number;
  value: number;
}

/** `low` and `high` are absent while the span has no finite value. */
interface Span {
  step: number;
  low?: Point;
  high?: Point;
}

function widen(span: Span, step: number, value: number): Span {
  if (!Number.isFinite(value)) return span;
  if (!span.low || value < span.low.value) span.low = { step, value };
  if (!span.high || value > span.high.value) span.high = { step, value };
  return span;
}

function pointsOf({ step, low, high }: Span): { step: number; value: number | null }[] {
  if (!low || !high) return [{ step, value: null }];
  if (low.step === high.step) return [high];
  return low.step < high.step ? [low, high] : [high, low];
}

/** Adds `step` to `ranges`, extending the last one where it follows on. */
export function addStep(ranges: StepRange[], step: number): void {
  const open = ranges.at(-1);
  if (open && (step === open.last || step === open.last + 1)) open.last = step;
  else ranges.push({ first: step, last: step });
}

/** Adds `step` to `ranges` that already reach past it. */
export function insertStep(ranges: StepRange[], step: number): void {
  const later = ranges.splice(ranges.findLastIndex(({ last }) => last < step - 1) + 1);
  for (const range of joinRanges([...later, { first: step, last: step }], 1)) ranges.push(range);
}

/** Joins ranges that fewer than `gap` steps separate, which would share a pixel anyway. */
export function joinRanges(ranges: readonly StepRange[], gap: number): StepRange[] {
  const joined: StepRange[] = [];
  for (const range of ranges.toSorted((a, b) => a.first - b.first)) {
    const open = joined.at(-1);
    if (open && range.first - open.last - 1 < gap) open.last = Math.max(open.last, range.last);
    else joined.push({ ...range });
  }
  return joined;
}
