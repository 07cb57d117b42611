// Checks as text for a terminal.
import { counted, formatNumber, formatShape, formatShare, shortDtype } from "../protocol/format";
import type { RecipeResult, TensorCheck } from "../quantize/check";
import type { Explanation } from "../quantize/explain";
import { describeCulprits } from "../quantize/heat-map";
import { adviseOn, remarksOnPlans } from "../quantize/layer/advice";
import { PRODUCT_LABELS, PRODUCTS } from "../quantize/layer/plans";
import type { LayerRanking, PlanResult } from "../quantize/layer/rank";
import type { LayerRow } from "../quantize/model/rows";
import {
  conclusionOf,
  describeDecision,
  effectColumns,
  errorOf,
  keyOf,
  type ModelTable,
  recipesIn,
  tableAsJson,
  tableAsMarkdown,
  worstFirst,
} from "../quantize/model/table";
import { describePort } from "../quantize/portability";
import {
  formatBias,
  formatError,
  formatSqnr,
  nonFiniteEffects,
  type Remark,
  remarksOn,
  verdict,
} from "../quantize/verdict";
import { type Column, printable, printTable } from "./output";

/** Keeps a leading newline, and escapes every other control character. */
export function printLine(text: string): void {
  process.stdout.write(
    `${text.startsWith("\n") ? `\n${printable(text.slice(1))}` : printable(text)}\n`,
  );
}

const COLUMNS: Column<RecipeResult>[] = [
  { title: "Recipe", cell: (result) => result.recipe },
  { title: "SQNR", cell: formatSqnr, align: "right" },
  { title: "RMS error", cell: formatError, align: "right" },
  { title: "Worst error", cell: (result) => formatNumber(result.worstError), align: "right" },
  { title: "Underflow", cell: (result) => formatShare(result.underflow), align: "right" },
  { title: "Saturation", cell: (result) => formatShare(result.saturation), align: "right" },
  { title: "Bias", cell: formatBias, align: "right" },
];

export function printRanking(checked: TensorCheck): void {
  const { name, dtype, shape, statistics, results } = checked;
  printLine(
    `${printable(name)}: ${shortDtype(dtype)} ${formatShape(shape)}, max |x| ${formatNumber(statistics.absmax ?? 0)}`,
  );
  printLine("");
  printTable(COLUMNS, results);
  printLine(`\n${verdict(checked).sentence}`);
  printRemarks("With them left in:", nonFiniteEffects(checked));
  printRemarks("\nNotes:", remarksOn(checked));
}

function printRemarks(title: string, remarks: Remark[]): void {
  if (remarks.length > 0) printLine(title);
  for (const { recipes, effect } of remarks) printLine(`  ${recipes}: ${effect}`);
}

export function printExplanation({ recipe, culprits, largest, ports }: Explanation): void {
  printLine(`\n${recipe}`);
  for (const sentence of describeCulprits(culprits)) printLine(`  ${sentence}`);
  printLine(
    `  The largest value, ${formatNumber(largest.value)}, is in row ${largest.row}, channel ${largest.column}.`,
  );
  for (const port of ports) {
    printLine(`  On ${port.hardware} (${port.format}):`);
    for (const sentence of Object.values(describePort(port))) printLine(`    ${sentence}`);
  }
}

export function printLayer(layer: LayerRanking): void {
  const products = PRODUCTS.map(
    (product): Column<PlanResult> => ({
      title: `Error in ${PRODUCT_LABELS[product]}`,
      cell: ({ products: { [product]: sqnrDb } }) =>
        sqnrDb === undefined ? "-" : formatError({ sqnrDb }),
      align: "right",
    }),
  );
  for (const map of layer.maps) {
    printLine(
      `\nMatrix multiplications with ${map.name}: ${counted(map.tokens, "token")}, ${map.inputs} to ${map.outputs} wide`,
    );
    if (map.tokensPerExpert) printLine(`Tokens per expert: ${map.tokensPerExpert.join(", ")}`);
    if (map.results.length > 0)
      printTable([{ title: "Recipe", cell: ({ label }) => label }, ...products], map.results);
    for (const note of map.notes) printLine(note);
    printRemarks("Notes:", remarksOnPlans(map));
  }
  const { sentence, configuration } = adviseOn(layer);
  printLine(`\n${sentence}`);
  if (configuration) for (const line of ["", ...configuration.split("\n")]) printLine(line);
}

export function printModelAs(
  { json, markdown }: { json?: boolean; markdown?: boolean },
  title: string,
  unordered: ModelTable,
): void {
  // Threads finish in any order, and equal rows should not.
  const rows = unordered.rows.toSorted((a, b) =>
    a.name.localeCompare(b.name, "en", { numeric: true }),
  );
  const table = { ...unordered, rows: worstFirst(rows) };
  if (json) process.stdout.write(tableAsJson(table));
  else if (markdown) process.stdout.write(tableAsMarkdown(title, table));
  else printModel(table);
}

function printModel(table: ModelTable): void {
  const columns: Column<LayerRow>[] = [
    { title: "Layer", cell: ({ name }) => name },
    { title: "Shape", cell: ({ shape }) => formatShape(shape) },
    ...effectColumns(table).map((column): Column<LayerRow> => ({ ...column, align: "right" })),
    ...recipesIn(table).map(
      ({ recipe, label }): Column<LayerRow> => ({
        title: label,
        cell: (row) => errorOf(row, recipe),
        align: "right",
      }),
    ),
    {
      title: "Decision",
      cell: (row) => [describeDecision(row), row.reason].filter(Boolean).join(": "),
    },
  ];
  if (table.effects) printLine(`${keyOf(table)}:`);
  printTable(columns, table.rows);
  printLine(`\n${conclusionOf(table)}`);
  printLine("--markdown and --json add the torchao configuration.");
}
