import { type Command, InvalidArgumentError } from "commander";
import type { Header, TensorEntry } from "../checkpoint/checkpoint";
import { locate } from "../node/checkpoints/hub";
import { type Scan, scanCheckpoint } from "../node/checkpoints/scan";
import type { Element } from "../numeric/dtypes";
import type { Statistics } from "../numeric/statistics";
import { formatBytes } from "../protocol/bytes";
import { counted, formatNumber, formatShape, shortDtype } from "../protocol/format";
import { toExactJson } from "./exact-json";
import { type Column, printable, printTable } from "./output";
import { withProgressBar } from "./progress";

interface Options {
  stats?: boolean;
  head?: number;
  json?: boolean;
}

type Row = TensorEntry & { statistics?: Statistics; first?: Element[] };

const MAX_HEAD = 1_000_000;
const MAX_METADATA_LINES = 20;
const BATCH_ROWS = 500;

export function addInspect(program: Command): void {
  program
    .command("inspect")
    .description("list a checkpoint's tensors")
    .argument("<path>", "a checkpoint's file or folder, or hf://org/model")
    .option("--stats", "read every value: NaN, Inf, zeros, largest magnitude and sum")
    .option("--head <n>", "show each tensor's first n values", parseHead)
    .option("--json", "print JSON")
    .action(inspect);
}

function parseHead(text: string): number {
  if (/^\d+$/.test(text) && Number(text) <= MAX_HEAD) return Number(text);
  throw new InvalidArgumentError(`It must be a whole number from 0 to ${MAX_HEAD}.`);
}

async function inspect(path: string, options: Options): Promise<void> {
  const { stats, head } = options;
  const location = await locate(path);
  const scan = await withProgressBar("Reading", (onProgress) =>
    scanCheckpoint(location, { stats, head, onProgress }),
  );
  if (options.json) await printAsJson(scan);
  else printAsTable(scan.header, rowsOf(scan), options);
}

function rowsOf({ tensors, statistics, first }: Scan, start = 0, end = Infinity): Row[] {
  return tensors.slice(start, end).map((entry, index) => ({
    statistics: statistics[start + index],
    first: first[start + index],
    ...entry,
  }));
}

/** A batch at a time, so that the text of a long listing is never all in memory. */
async function printAsJson(scan: Scan): Promise<void> {
  const { format, step, metadata } = scan.header;
  process.stdout.write(`{
  "format": ${toExactJson(format)},
  "step": ${step ?? null},
  "metadata": ${toExactJson(Object.fromEntries(metadata))},
  "tensors": [`);
  for (let start = 0; start < scan.tensors.length; start += BATCH_ROWS) {
    const rows = rowsOf(scan, start, start + BATCH_ROWS);
    const text = rows.map((row) => `\n    ${toExactJson(toJsonRow(row))}`).join(",");
    await new Promise((written) => process.stdout.write(start > 0 ? `,${text}` : text, written));
  }
  process.stdout.write("\n  ]\n}\n");
}

function toJsonRow({ name, dtype, shape, bytes, statistics, first, ...notes }: Row): object {
  const values = { shape, ...statistics, first };
  const pairs = (shape.at(-1) ?? 1) / 2;
  if (dtype !== "float4_e2m1fn" || !Number.isInteger(pairs))
    return { name, dtype, bytes, ...values, ...notes };
  // To torch an fp4 element is a byte of two values, which has no one magnitude or sum.
  return {
    name,
    dtype: "float4_e2m1fn_x2",
    bytes,
    shape: shape.with(-1, pairs),
    ...(statistics && { nan: 0, inf: 0, zeros: null, absmax: null, sum: null }),
    first: first && null,
    unpacked: values,
    ...notes,
  };
}

function printAsTable(header: Header, rows: Row[], { stats, head }: Options): void {
  const statistic = (title: string, key: keyof Statistics, format: (n: number) => string) => ({
    title,
    align: "right" as const,
    cell: ({ statistics }: Row) => (statistics?.[key] == null ? "-" : format(statistics[key])),
  });
  const whole = (count: number) => count.toLocaleString("en-US");
  const columns: Column<Row>[] = [
    { title: "Tensor", cell: (row) => row.name },
    { title: "Dtype", cell: (row) => shortDtype(row.dtype) },
    { title: "Shape", cell: (row) => formatShape(row.shape) },
    { title: "Size", cell: (row) => formatBytes(row.bytes), align: "right" },
  ];
  if (stats) {
    columns.push(
      statistic("NaN", "nan", whole),
      statistic("Inf", "inf", whole),
      statistic("Zeros", "zeros", whole),
      statistic("Max |x|", "absmax", formatNumber),
      statistic("Sum", "sum", formatNumber),
    );
  }
  if (head) {
    columns.push({ title: "First", cell: ({ first = [] }) => first.map(formatElement).join(", ") });
  }
  const noteOn = ({ scales, where, absent, layout, parameter }: Row) => {
    const state = scales ?? where ?? layout ?? (absent && (stats || head) && "no values");
    return [parameter && `of ${parameter}`, state].filter(Boolean).join(", ");
  };
  if (rows.some(noteOn)) columns.push({ title: "Note", cell: noteOn });
  if (rows.length > 0) printTable(columns, rows);

  const summary = [
    `${header.name}: ${header.format}, ${counted(rows.length, "tensor")}, ${formatBytes(header.size)}`,
    ...header.metadata.slice(0, MAX_METADATA_LINES).map(([key, value]) => `  ${key}: ${value}`),
  ];
  const hidden = header.metadata.length - MAX_METADATA_LINES;
  if (hidden > 0) summary.push(`  and ${hidden} more, which --json prints`);
  process.stdout.write(`\n${summary.map(printable).join("\n")}\n`);
}

function formatElement(element: Element): string {
  if (Array.isArray(element)) return `(${element.map(formatNumber).join(", ")})`;
  const isWhole =
    typeof element === "bigint" || (Number.isInteger(element) && Math.abs(element) <= 2 ** 32);
  return isWhole ? String(element) : formatNumber(element);
}
