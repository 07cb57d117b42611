// Multiplies a linear map's operands with and without quantizing them, and sums the differences.
import type { Kernels } from "../../numeric/kernels";
import type { Recipe } from "../recipe";
import { type Along, Lines, type Source } from "./operand";
import type { Operand, Plan, Product } from "./plans";
import { linesWithin } from "./sample";

export interface Operands {
  /** [tokens, inputs]. */
  input: Source;
  /** [outputs, inputs], or the other way if `transposed`. */
  weight: Source;
  /** [tokens, outputs]. */
  gradient?: Source;
  transposed: boolean;
}

/** Σ of the exact product's squares, and of each plan's squared errors. */
export interface ProductError {
  signal: number;
  noise: number[];
  /** Whether the sums are estimates from some of the product's rows and columns. */
  isSampled: boolean;
}

type Side = [Operand, Along];

function sidesOf(product: Product, transposed: boolean): [Side, Side] {
  const [byOutput, byInput]: [Along, Along] = transposed
    ? ["columns", "rows"]
    : ["rows", "columns"];
  if (product === "output")
    return [
      ["input", "rows"],
      ["weight", byOutput],
    ];
  if (product === "inputGradient")
    return [
      ["gradient", "rows"],
      ["weight", byInput],
    ];
  return [
    ["gradient", "columns"],
    ["input", "columns"],
  ];
}

export interface Trial {
  plans: readonly Plan[];
  recipeFor(name: string, operand: Operand): Recipe;
  /** The most multiplications in one product. */
  budget: number;
}

/** Undefined if an operand is missing, or if it or the product is not finite. */
export function measureProduct(
  kernels: Kernels,
  operands: Operands,
  product: Product,
  { plans, recipeFor, budget }: Trial,
): ProductError | undefined {
  const [[leftName, leftAlong], [rightName, rightAlong]] = sidesOf(product, operands.transposed);
  const [leftSource, rightSource] = [operands[leftName], operands[rightName]];
  if (!leftSource || !rightSource || !Number.isFinite(leftSource.amax + rightSource.amax))
    return undefined;

  const sizes = [leftSource.matrix[leftAlong], rightSource.matrix[rightAlong]] as const;
  const depth = leftSource.matrix[leftAlong === "rows" ? "columns" : "rows"];
  const counts = linesWithin(budget, ...sizes, depth);
  const left = new Lines(leftSource, leftAlong, counts[0]);
  const right = new Lines(rightSource, rightAlong, counts[1]);
  const exact = kernels.multiplier.multiply(left.exact, right.exact);
  const distanceTo = (other?: Float64Array) => {
    let sum = 0;
    left.weights.forEach((leftWeight, row) => {
      let rowSum = 0;
      for (
        let column = 0, at = row * right.weights.length;
        column < right.weights.length;
        column++, at++
      ) {
        const difference = (exact[at] as number) - (other ? (other[at] as number) : 0);
        rowSum += difference * difference * (right.weights[column] as number);
      }
      sum += rowSum * leftWeight;
    });
    return Number.isNaN(sum) ? Infinity : sum;
  };
  const signal = distanceTo();
  if (signal === Infinity) return undefined;

  const known = new Map<string, number>();
  const noise = plans.map(({ products }) => {
    const pair = products[product];
    if (!pair || exact.length === 0) return 0;
    const key = pair.join(" ");
    if (!known.has(key)) {
      const restoredLeft = left.restored(kernels, recipeFor(pair[0], leftName));
      const restoredRight = right.restored(kernels, recipeFor(pair[1], rightName));
      known.set(key, distanceTo(kernels.multiplier.multiply(restoredLeft, restoredRight)));
    }
    return known.get(key) as number;
  });
  return {
    signal,
    noise,
    isSampled: [...left.weights, ...right.weights].some((weight) => weight > 1),
  };
}
