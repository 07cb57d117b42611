// The whole model's table: its order, its conclusion and its exports.
import { counted, formatShape } from "../../protocol/format";
import { toJson } from "../../protocol/json";
import { formatGradientError, formatLossChange } from "../effect";
import { TOLERABLE_DB } from "../layer/advice";
import { type Conversion, conversionCode } from "../offered-code";
import { formatError } from "../verdict";
import { describeEffects, type ModelEffects } from "./budget";
import { type LayerRow, WEIGHT_LIMITS } from "./rows";

export interface ModelTable {
  /** What the errors are of: stored weights, or the worst of each live layer's products. */
  basis: "weights" | "products";
  rows: LayerRow[];
  /** Of a live model, once all of its layers have been checked. */
  effects?: ModelEffects;
}

export interface EffectColumn {
  title: string;
  /** Larger is worse. */
  size(row: LayerRow): number;
  cell(row: LayerRow): string;
}

const EFFECT_COLUMNS: EffectColumn[] = [
  {
    title: "Model's gradients",
    size: ({ effect }) => effect?.gradientError ?? -1,
    cell: ({ effect }) => (effect ? formatGradientError(effect.gradientError) : "-"),
  },
  {
    title: "Model's loss",
    size: ({ effect }) => effect?.lossChange ?? -Infinity,
    cell: ({ effect }) => (effect ? formatLossChange(effect.lossChange) : "-"),
  },
];

export function effectColumns({ rows }: ModelTable): EffectColumn[] {
  return rows.some(({ effect }) => effect) ? EFFECT_COLUMNS : [];
}

const DECISIONS = { keep: "keep", convert: "convert", unknown: "not judged" } as const;
const ORDER = Object.keys(DECISIONS);

/** The figure that orders rows: that of fp8 rowwise, or else of the row's best recipe. */
function figureOf({ results }: LayerRow): number {
  const usual = results.find(({ recipe }) => /^(rowwise(:float8_e4m3fn)?|moe)$/.test(recipe));
  return (usual ?? results[0])?.sqnrDb ?? -Infinity;
}

/** It can be converted, but there is a catch, such as groups that fail in backward. */
export function needsCare({ decision, reason }: LayerRow): boolean {
  return decision === "convert" && reason !== undefined;
}

export function worstFirst(rows: readonly LayerRow[]): LayerRow[] {
  return rows.toSorted(
    (a, b) =>
      ORDER.indexOf(a.decision) - ORDER.indexOf(b.decision) ||
      Number(needsCare(b)) - Number(needsCare(a)) ||
      (b.effect?.gradientError ?? 0) - (a.effect?.gradientError ?? 0) ||
      figureOf(a) - figureOf(b) ||
      0,
  );
}

/** Every recipe that some row has, in a fixed order. */
export function recipesIn({ rows }: ModelTable): { recipe: string; label: string }[] {
  const labels = new Map(
    rows.flatMap(({ results }) => results.map((it) => [it.recipe, it.label] as const)),
  );
  return [...labels]
    .map(([recipe, label]) => ({ recipe, label }))
    .sort((a, b) => a.label.localeCompare(b.label, "en"));
}

export function errorOf({ results }: LayerRow, recipe: string): string {
  const result = results.find((it) => it.recipe === recipe);
  return result ? formatError(result) : "-";
}

export function conclusionOf({ basis, rows, effects }: ModelTable): string {
  const count = (decision: LayerRow["decision"]) =>
    rows.filter((row) => row.decision === decision).length;
  const unknown = count("unknown") > 0 ? ` Another ${count("unknown")} could not be judged.` : "";
  const careful = rows.filter(needsCare).length;
  const care = careful > 0 ? `, ${careful} of them with care` : "";
  const ofProducts = `Each error is the largest in the layer's three matrix multiplications, on one step, and the limit is ${formatError({ sqnrDb: TOLERABLE_DB })}.`;
  const scope =
    basis === "weights"
      ? `The errors are of the weights alone, and the limit is ${formatError(WEIGHT_LIMITS)}. Weights alone cannot say which layers can go to fp8: layers with the same error here may differ widely in what they do to the loss and the gradients. Check a live run to measure that.`
      : [
          ...(effects ? describeEffects(effects) : []),
          ...(!effects || effects.failure ? [ofProducts] : []),
        ].join(" ");
  const keep = count("keep") > 0 ? `keep ${count("keep")} in high precision and ` : "";
  return `Of ${counted(rows.length, "layer")}, ${keep}convert ${count("convert")} to fp8${care}.${unknown} ${scope}`;
}

/** How to read the figures. */
export function keyOf(table: ModelTable): string {
  if (table.basis === "weights") return "RMS error of each weight, by recipe";
  const products = "RMS error of each layer's worst matrix multiplication, by recipe";
  return effectColumns(table).length > 0
    ? `The change in the model's gradients and loss with only that layer in fp8, and then the ${products}`
    : products;
}

/** Python that converts the layers that can take it, each with its own recipe. */
export function configurationOf({ rows }: ModelTable): string | undefined {
  const conversions = new Map<string, Conversion & { layers: string[] }>();
  for (const { decision, module, model, isLinear, recipe = "rowwise" } of rows) {
    if (decision !== "convert") continue;
    const key = `${model} ${recipe}`;
    const conversion = conversions.get(key) ?? { recipe, model, layers: [], mayNeedSwap: false };
    conversion.layers.push(module);
    conversion.mayNeedSwap ||= !isLinear;
    conversions.set(key, conversion);
  }
  const inOrder = [...conversions].sort(([a], [b]) => a.localeCompare(b, "en"));
  return inOrder.length > 0 ? conversionCode(inOrder.map(([, it]) => it)) : undefined;
}

export function tableAsJson(table: ModelTable): string {
  const keep = table.rows.filter(({ decision }) => decision === "keep").map(({ name }) => name);
  const { basis, effects, rows: layers } = table;
  return `${toJson({ basis, conclusion: conclusionOf(table), effects, keep, layers, configuration: configurationOf(table) }, 2)}\n`;
}

export function tableAsMarkdown(title: string, table: ModelTable): string {
  const recipes = recipesIn(table);
  const line = (cells: string[]) => `| ${cells.map(plainText).join(" | ")} |`;
  const effects = effectColumns(table);
  const figures = [...effects.map((it) => it.title), ...recipes.map(({ label }) => label)];
  const header = ["Layer", "Shape", "Decision", ...figures, "Why"];
  const rows = table.rows.map((row) =>
    line([
      row.name,
      formatShape(row.shape),
      describeDecision(row),
      ...effects.map(({ cell }) => cell(row)),
      ...recipes.map(({ recipe }) => errorOf(row, recipe)),
      row.reason ?? "",
    ]),
  );
  const configuration = configurationOf(table);
  const blocks = [
    `# Low-precision check of ${plainText(title)}`,
    conclusionOf(table),
    `${keyOf(table)}:`,
    [line(header), `|${" --- |".repeat(header.length)}`, ...rows].join("\n"),
    // No name can close the fence, since each is quoted on a line of its own.
    ...(configuration ? [`\`\`\`python\n${configuration}\n\`\`\``] : []),
  ];
  return `${blocks.join("\n\n")}\n`;
}

export function describeDecision({ decision, recipe, results }: LayerRow): string {
  return results.find((it) => it.recipe === recipe)?.label ?? DECISIONS[decision];
}

/** Names come from files, and must not become links, HTML or new cells. */
function plainText(text: string): string {
  return text.replace(/[\\`*_[\]<>|&~!$]/g, "\\$&").replace(/\p{Cc}/gu, " ");
}
