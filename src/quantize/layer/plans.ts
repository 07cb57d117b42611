// How each training recipe quantizes the two operands of each of a layer's three products.
import type { LinearMap } from "../../protocol/captured-layer";
import { describeMisfitGroups } from "../experts";

export const PRODUCTS = ["output", "inputGradient", "weightGradient"] as const;
export type Product = (typeof PRODUCTS)[number];

export const PRODUCT_LABELS: Record<Product, string> = {
  output: "output",
  inputGradient: "input gradient",
  weightGradient: "weight gradient",
};

export type Operand = "input" | "weight" | "gradient";

/** Names of tensor recipes. A "row" lies along the dimension that the product sums over. */
type Pair = readonly [left: string, right: string];

/** A rule of the GPU kernels that the layer breaks. It `blocks` if padding tokens cannot mend it. */
export interface Obstacle {
  blocks: boolean;
  message: string;
}

export interface Plan {
  name: string;
  label: string;
  /** The id by which the probe says that a layer runs it. Absent where that is the label. */
  recordedAs?: string;
  /** X and W; G and W; G and X. A product that is left out stays in high precision. */
  products: Partial<Record<Product, Pair>>;
  /** What the layer's widths, and its tokens or each expert's, must be multiples of. */
  multiples?: { widths: number; tokens?: number };
  caveat?: string;
}

const same = (recipe: string) => ({
  output: [recipe, recipe] as const,
  inputGradient: [recipe, recipe] as const,
  weightGradient: [recipe, recipe] as const,
});

/** e4m3 forward, and e5m2 for the gradient. */
function hybrid(family: string): Plan["products"] {
  const [e4m3, e5m2] = [`${family}:float8_e4m3fn`, `${family}:float8_e5m2`];
  return { output: [e4m3, e4m3], inputGradient: [e5m2, e4m3], weightGradient: [e5m2, e4m3] };
}

/** Only inside products: one scale, rounded down to a power of two. */
export const TENSORWISE_POWER_OF_TWO = "tensorwise:float8_e4m3fn:power-of-two";

const ROWWISE = "rowwise:float8_e4m3fn";
const RUNS = "blockwise:float8_e4m3fn:1x128";
const TILES = "blockwise:float8_e4m3fn:128x128";
const MX = "mx:float8_e4m3fn:rceil";

const BF16: Plan = { name: "bf16", label: "bf16", products: same("cast:bfloat16") };

const MX_PLANS: Plan[] = [
  { name: "mxfp8", label: "mxfp8", products: same(MX), multiples: { widths: 32, tokens: 32 } },
  {
    name: "mxfp8_wgrad_with_hp",
    label: "mxfp8 (weight gradient unquantized)",
    recordedAs: "mxfp8 wgrad_with_hp",
    products: { output: [MX, MX], inputGradient: [MX, MX] },
    multiples: { widths: 32 },
  },
];

export const LINEAR_PLANS: Plan[] = [
  BF16,
  {
    name: "tensorwise",
    label: "fp8 tensorwise",
    products: hybrid("tensorwise"),
    multiples: { widths: 16, tokens: 16 },
  },
  {
    name: "rowwise",
    label: "fp8 rowwise",
    products: same(ROWWISE),
    multiples: { widths: 16, tokens: 16 },
  },
  {
    name: "rowwise_with_gw_hp",
    label: "fp8 rowwise (weight gradient unquantized)",
    recordedAs: "fp8 rowwise_with_gw_hp",
    products: { output: [ROWWISE, ROWWISE], inputGradient: [ROWWISE, TENSORWISE_POWER_OF_TWO] },
    multiples: { widths: 16 },
  },
  {
    name: "blockwise",
    label: "fp8 blockwise",
    products: { output: [RUNS, TILES], inputGradient: [RUNS, TILES], weightGradient: [RUNS, RUNS] },
    multiples: { widths: 128, tokens: 128 },
  },
  ...MX_PLANS,
  {
    name: "delayed",
    label: "fp8 delayed",
    products: hybrid("delayed"),
    multiples: { widths: 16, tokens: 8 },
  },
  {
    name: "nvfp4",
    label: "nvfp4",
    products: same("nvfp4"),
    multiples: { widths: 128, tokens: 128 },
    caveat:
      "This is plain NVFP4. torchao's training recipe adds a Hadamard transform, 2-D weight blocks and stochastic rounding, which change its error.",
  },
];

/** Taken one expert at a time, torchao's jagged scales are rowwise scales. */
export const EXPERT_PLANS: Plan[] = [
  BF16,
  {
    name: "moe",
    label: "fp8 MoE rowwise",
    products: same(ROWWISE),
    multiples: { widths: 16, tokens: 16 },
  },
  ...MX_PLANS,
];

/** The plan that a layer runs, from the id that the probe recorded. Undefined for a custom one. */
export function planRecordedAs(id: string | undefined): Plan | undefined {
  return [...LINEAR_PLANS, ...EXPERT_PLANS].find((plan) => (plan.recordedAs ?? plan.label) === id);
}

export function labelOfPlan(name: string): string {
  return [...LINEAR_PLANS, ...EXPERT_PLANS].find((plan) => plan.name === name)?.label ?? name;
}

export function describeRecordedRecipe(id: string): string {
  return planRecordedAs(id)?.label ?? id;
}

export function obstaclesTo(
  { multiples }: Plan,
  { inputs, outputs, tokens, experts }: LinearMap,
): Obstacle[] {
  if (!multiples) return [];
  const obstacles: Obstacle[] = [];
  if (inputs % multiples.widths !== 0 || outputs % multiples.widths !== 0) {
    const message = `The kernels need widths that are multiples of ${multiples.widths}, and this layer maps ${inputs} to ${outputs}.`;
    obstacles.push({ blocks: true, message });
  }
  if (!multiples.tokens) return obstacles;
  const message = experts
    ? describeMisfitGroups(experts.tokens, multiples.tokens)
    : tokens % multiples.tokens !== 0 &&
      `The token count must be a multiple of ${multiples.tokens}, and this step has ${tokens}. On a GPU the forward pass can run while backward fails. Pad the batch.`;
  return message ? [...obstacles, { blocks: false, message }] : obstacles;
}
