// How numbers are written for people, the same in every view and in the terminal.

const SHORT_DTYPES: Record<string, string> = {
  float64: "fp64",
  float32: "fp32",
  float16: "fp16",
  bfloat16: "bf16",
};

/** `float16` is "fp16" and `float8_e4m3fn` is "fp8 e4m3fn". Other names stay as torch has them. */
export function shortDtype(dtype: string): string {
  return Object.hasOwn(SHORT_DTYPES, dtype)
    ? (SHORT_DTYPES[dtype] as string)
    : dtype.replace(/^float(\d)_/, "fp$1 ");
}

/** Four significant digits, and whole numbers in full up to 10^6 so that 65504 stays 65504. */
export function formatNumber(value: number): string {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return value.toExponential(2).replace("e+", "e");
  }
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

/** Without the zeros that pad an exponent's digits: 5e-4. */
export function formatBriefly(value: number): string {
  return formatNumber(value).replace(/\.?0+e/, "e");
}

/** A fraction as a percentage that reads 0% or 100% only when it is exactly that. */
export function formatShare(fraction: number): string {
  if (fraction > 0 && fraction < 1e-4) return "<0.01%";
  if (fraction > 0.999 && fraction < 1) return ">99.9%";
  return `${Number((fraction * 100).toPrecision(3))}%`;
}

export function formatShape(shape: readonly number[]): string {
  return `[${shape.join(", ")}]`;
}

/** "1 step", "1,200 steps". */
export function counted(count: number, noun: string, plural = `${noun}s`): string {
  return `${count.toLocaleString("en-US")} ${count === 1 ? noun : plural}`;
}
