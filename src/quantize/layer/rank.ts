// Ranks training recipes by the error that they put into a live layer's three products.
import { type Checkpoint, tensorNamed } from "../../checkpoint/checkpoint";
import { E4M3FN } from "../../numeric/formats";
import type { Kernels } from "../../numeric/kernels";
import { asTensor, type Matrix, readMatrix, sliceRows } from "../../numeric/matrix";
import { scan } from "../../numeric/scan";
import { type Progress, stage } from "../../numeric/tensor";
import { amaxHistory, type CapturedLayer, type LinearMap } from "../../protocol/captured-layer";
import { counted, shortDtype } from "../../protocol/format";
import type { Effect } from "../../protocol/fp8-wire";
import { recipeNamed } from "../catalog";
import { decibels } from "../check";
import { describeEmptyExperts } from "../experts";
import { multipliersFrom, type Recipe } from "../recipe";
import { scalerFor } from "../scaler";
import { amaxToPowerOfTwoScale } from "../torchao";
import { Source } from "./operand";
import {
  EXPERT_PLANS,
  LINEAR_PLANS,
  type Obstacle,
  type Operand,
  obstaclesTo,
  type Plan,
  PRODUCT_LABELS,
  PRODUCTS,
  type Product,
  TENSORWISE_POWER_OF_TWO,
} from "./plans";
import { measureProduct, type Operands, type ProductError } from "./products";

export interface PlanResult extends Pick<Plan, "label" | "caveat"> {
  recipe: string;
  /** The SQNR of each product that could be measured. Infinity for one kept in high precision. */
  products: Partial<Record<Product, number>>;
  /** That of its worst product. */
  sqnrDb: number;
  /** The same for each expert. Null for one without tokens. */
  experts?: (number | null)[];
  obstacles: Obstacle[];
}

export interface MapRanking extends Pick<LinearMap, "name" | "tokens" | "inputs" | "outputs"> {
  tokensPerExpert?: number[];
  /** Best first. Empty if no product could be measured; the notes then say why. */
  results: PlanResult[];
  notes: string[];
}

export interface LayerRanking
  extends Pick<CapturedLayer, "module" | "class" | "isLinear" | "recipe"> {
  maps: MapRanking[];
  /** Tokens per expert on earlier audited steps, oldest first. */
  routing: { step: number; tokens: number[] }[];
  /** What converting only this layer does to the model, as far as the trainer was asked. */
  effects?: {
    budget: number;
    byRecipe: Record<string, Effect & { step: number }>;
    isPending?: boolean;
    failure?: string;
  };
}

/** Multiplications for each product and recipe: 256 x 256 cells of a 4096-wide layer. */
const BUDGET = 2 ** 28;

/** With `only`, just that recipe is measured, or for experts their one float8 recipe. */
export function rankLayer(
  kernels: Kernels,
  capture: Checkpoint,
  layer: CapturedLayer,
  progress: Progress,
  only?: string,
): LayerRanking {
  const { module, isLinear, recipe, history, maps } = layer;
  return {
    module,
    class: layer.class,
    isLinear,
    recipe,
    maps: maps.map((map, index) =>
      rankMap(
        kernels,
        capture,
        layer,
        map,
        stage(progress, index / maps.length, (index + 1) / maps.length),
        only,
      ),
    ),
    routing: history.flatMap(({ step, tokensPerExpert: tokens }) =>
      tokens ? { step, tokens } : [],
    ),
  };
}

function rankMap(
  kernels: Kernels,
  capture: Checkpoint,
  layer: CapturedLayer,
  map: LinearMap,
  progress: Progress,
  only: string | undefined,
): MapRanking {
  const histories = {
    input: amaxHistory(layer, "input"),
    weight: amaxHistory(layer, map.name),
    gradient: amaxHistory(layer, "output.grad"),
  };
  const hasHistory = histories.input && histories.weight && (histories.gradient || !map.gradient);
  const all = map.experts
    ? EXPERT_PLANS
    : LINEAR_PLANS.filter(({ name }) => hasHistory || name !== "delayed");
  const plans = all.filter(({ name }) => !only || name === only || name === "moe");
  const recipeFor = (name: string, operand: Operand) =>
    name === TENSORWISE_POWER_OF_TWO
      ? tensorwisePowerOfTwo()
      : recipeNamed(name, { amaxHistory: histories[operand] });

  const groups = groupsOf(kernels, capture, layer, map);
  const trial = { plans, recipeFor, budget: BUDGET / groups.length / layer.maps.length };
  const errors = groups.map((load, group) => {
    const operands = load();
    return (
      operands &&
      PRODUCTS.map((product, index) => {
        progress((group + index / PRODUCTS.length) / groups.length);
        return measureProduct(kernels, operands, product, trial);
      })
    );
  });

  const present = errors.filter((it) => it !== undefined);
  const measured = PRODUCTS.filter(
    (_, index) => present.length > 0 && present.every((it) => it[index]),
  );
  const sqnrOf = (parts: (ProductError | undefined)[][], product: Product, plan: number) => {
    const sum = (term: (error: ProductError) => number) =>
      parts.reduce(
        (total, part) => total + term(part[PRODUCTS.indexOf(product)] as ProductError),
        0,
      );
    return decibels(
      sum(({ signal }) => signal),
      sum(({ noise }) => noise[plan] as number),
    );
  };
  const results = (measured.length > 0 ? plans : []).map((plan, index): PlanResult => {
    const worst = (parts: typeof present) =>
      Math.min(...measured.map((it) => sqnrOf(parts, it, index)));
    return {
      recipe: plan.name,
      label: plan.label,
      caveat: plan.name === "delayed" ? describeHistory(layer) : plan.caveat,
      products: Object.fromEntries(measured.map((it) => [it, sqnrOf(present, it, index)])),
      sqnrDb: worst(present),
      experts: map.experts && errors.map((expert) => (expert ? worst([expert]) : null)),
      obstacles: obstaclesTo(plan, map),
    };
  });

  const isSampled = present.some((products) => products.some((it) => it?.isSampled));
  const notes = [
    map.sampling,
    isSampled &&
      "Large multiplications are estimated from a sample of their rows and columns, which always holds the outliers.",
    describeUnmeasured(map, measured, layer),
    map.experts && describeEmptyExperts(map.experts.tokens),
  ];
  const { name, tokens, inputs, outputs } = map;
  return {
    name,
    tokens,
    inputs,
    outputs,
    tokensPerExpert: map.experts?.tokens,
    results: results.sort((a, b) => b.sqnrDb - a.sqnrDb || 0),
    notes: notes.filter((note) => typeof note === "string"),
  };
}

/** One loader for a plain map, or one for each expert, which gives nothing if it has no rows. */
function groupsOf(
  kernels: Kernels,
  capture: Checkpoint,
  { autocast }: CapturedLayer,
  map: LinearMap,
): (() => Operands | undefined)[] {
  const read = (name: string) => readMatrix(kernels, tensorNamed(capture, name));
  const [input, weight] = [read(map.input), read(map.weight)];
  const gradient = map.gradient === undefined ? undefined : read(map.gradient);
  // Autocast rounds the input before any recipe sees it, but not the weight.
  if (autocast && autocast !== tensorNamed(capture, map.input).dtype.name)
    castInPlace(kernels, input, autocast);

  const offsets = map.experts?.offsets ?? [input.rows];
  const weightRows = weight.rows / offsets.length;
  return offsets.map((end, group) => () => {
    const start = offsets[group - 1] ?? 0;
    if (start === end) return undefined;
    return {
      input: new Source(sliceRows(input, start, end), map.amax?.input),
      weight: new Source(
        sliceRows(weight, group * weightRows, (group + 1) * weightRows),
        map.amax?.weight,
      ),
      gradient: gradient && new Source(sliceRows(gradient, start, end), map.amax?.gradient),
      transposed: map.transposed,
    };
  });
}

function castInPlace(kernels: Kernels, matrix: Matrix, dtype: string): void {
  const [recipe, tensor] = [recipeNamed(`cast:${dtype}`), asTensor(matrix)];
  const scaler = scalerFor(kernels, recipe, { tensor, amax: NaN, tables: new Map() });
  for (const chunk of scan(kernels, tensor, () => {})) {
    matrix.values.set(
      kernels.quantizer.quantize(recipe, chunk, scaler.scalesOf(chunk)).restored,
      chunk.start,
    );
  }
}

function tensorwisePowerOfTwo(): Recipe {
  const scalesFor = (peaks: Float32Array) =>
    multipliersFrom(peaks, (amax) => amaxToPowerOfTwoScale(E4M3FN, amax));
  return {
    ...recipeNamed("tensorwise:float8_e4m3fn"),
    scaling: { grain: { kind: "tensor" }, scalesFor },
  };
}

function describeHistory({ history }: CapturedLayer): string {
  const [first, last] = [history[0]?.step ?? 0, history.at(-1)?.step ?? 0];
  const gaps =
    history.length < last - first + 1
      ? ", not every step, so a real history may hold larger values"
      : "";
  return `Its amax history is that of ${counted(history.length, "audited step")} from ${first} to ${last}${gaps}.`;
}

function describeUnmeasured(
  map: LinearMap,
  measured: Product[],
  { autocast }: CapturedLayer,
): string | undefined {
  if (!map.gradient && measured.includes("output")) {
    return "No gradient reached this layer on this step, so only its output is measured.";
  }
  const missing = PRODUCTS.filter((product) => !measured.includes(product)).map(
    (it) => PRODUCT_LABELS[it],
  );
  if (missing.length === 0) return undefined;
  const dtype = autocast ? ` in ${shortDtype(autocast)}` : "";
  return `The ${new Intl.ListFormat("en").format(missing)} could not be measured, because an operand or the result holds NaN or Inf${dtype}. Check the layer on a finite step.`;
}
