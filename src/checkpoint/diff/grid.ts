import type { Dtype } from "../../numeric/dtypes";
import { type FloatFormat, FORMATS } from "../../numeric/formats";

const FLOAT64 = { name: "float64", mantissaBits: 52, minNormal: 2 ** -1022, max: Number.MAX_VALUE };

/** Adding this and taking it away rounds to a whole number, ties to even. */
const ROUNDER = 1.5 * 2 ** 52;

const float = new Float64Array(1);
const words = new Uint32Array(float.buffer);

function exponentField(size: number): number {
  float[0] = size;
  return ((words[1] as number) >>> 20) & 0x7ff;
}

/** The values that a float format can hold, for loops that `round` would be too slow for. */
export class Grid {
  private static readonly known = new Map<string, Grid>();

  readonly name: string;
  readonly mantissaBits: number;
  private readonly max: number;
  private readonly perBinade: number;
  private readonly lowestField: number;
  /** The distance between neighbours, by float64 exponent field. */
  private readonly spacings = new Float64Array(2048);

  private constructor(format: Pick<FloatFormat, keyof typeof FLOAT64>) {
    ({ name: this.name, mantissaBits: this.mantissaBits, max: this.max } = format);
    this.perBinade = 2 ** format.mantissaBits;
    this.lowestField = exponentField(format.minNormal);
    for (let field = 0; field < this.spacings.length; field++) {
      this.spacings[field] = 2 ** (Math.max(field, this.lowestField) - 1023) / this.perBinade;
    }
  }

  /** Undefined for integers. */
  static of({ name }: Pick<Dtype, "name">): Grid | undefined {
    const format = [...FORMATS, FLOAT64].find((it) => it.name === name);
    if (format && !Grid.known.has(name)) Grid.known.set(name, new Grid(format));
    return Grid.known.get(name);
  }

  /** Whether `rounded` is the nearest value to `value`. Past the range, casts differ: none is. */
  roundsTo(value: number, rounded: number): boolean {
    if (!Number.isFinite(value)) return Object.is(value, rounded);
    const spacing = this.spacings[exponentField(value)] as number;
    return (
      (value / spacing + ROUNDER - ROUNDER) * spacing === rounded && Math.abs(rounded) <= this.max
    );
  }

  /** How many steps of the format lie between two finite values. Parts of a step count. */
  ulps(a: number, b: number): number {
    if (a < 0 !== b < 0) return this.ulps(Math.abs(a), 0) + this.ulps(Math.abs(b), 0);
    const fieldA = Math.max(exponentField(a), this.lowestField);
    const fieldB = Math.max(exponentField(b), this.lowestField);
    const steps =
      Math.abs(a) / (this.spacings[fieldA] as number) -
      Math.abs(b) / (this.spacings[fieldB] as number);
    return Math.abs((fieldA - fieldB) * this.perBinade + steps);
  }
}
