import { BFLOAT16, E4M3FN, E5M2, FLOAT16, FLOAT32, type FloatFormat } from "../numeric/formats";
import { round } from "../numeric/rounding";
import { formatNumber, formatShare, shortDtype } from "../protocol/format";

const SHOWN = [BFLOAT16, FLOAT16, E4M3FN, E5M2];

/** Markdown on what a Python number becomes in each format. Undefined unless it is a float. */
export function describeFloat(literal: string): string | undefined {
  const value = Number(literal.replaceAll("_", ""));
  if (/^0[xob]/i.test(literal) || !/[.e]/i.test(literal)) return undefined;
  if (!Number.isFinite(value) || value === 0) return undefined;
  // torch narrows a Python float to fp32 first, which can decide a tie.
  const single = round(FLOAT32, value, "non-finite");
  const rows = SHOWN.map((format) => {
    const stored = round(format, single, "non-finite");
    return `| ${shortDtype(format.name)}&nbsp; | ${written(format, stored)} | &nbsp;${effect(format, value, stored)} |`;
  });
  return [`| \`${literal}\` in | Becomes | |`, "|:--|--:|:--|", ...rows].join("\n");
}

function written(format: FloatFormat, value: number): string {
  // With no Inf to overflow to, torch 2.13 saturates and ml_dtypes gives NaN.
  if (Number.isNaN(value)) return `${format.max} or NaN`;
  if (!Number.isFinite(value)) return formatNumber(value);
  const digits = Number(value.toPrecision(7));
  const isPlain = value === 0 || (value >= 1e-4 && value < 1e7);
  return isPlain ? String(digits) : digits.toExponential().replace("e+", "e");
}

function effect(format: FloatFormat, value: number, stored: number): string {
  if (!Number.isFinite(stored)) return `overflows: the largest is ${formatNumber(format.max)}`;
  if (stored === 0) return `underflows: the smallest is ${formatNumber(format.minSubnormal)}`;
  if (stored === value) return "exact";
  const error = formatShare(Math.abs(stored - value) / value).replace("<", "under ");
  return `off by ${error}${stored < format.minNormal ? ", subnormal" : ""}`;
}
