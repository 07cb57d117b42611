// The words for a layer beside its line of source.
import { counted, shortDtype } from "../protocol/format";
import { markdownText } from "../protocol/markdown";
import { describeHeadroom, describeHealth, describeValues, joinParts } from "../run/describe";
import { headroomBits } from "../run/headroom";
import type { Health } from "../run/health";
import { type Layer, layerTitle, tensorsOf } from "../run/layers";

/** With more room than this, a factor of 16, the headroom is only in the hover. */
const TIGHT_BITS = 4;
/** VS Code cuts a line's hints off here by default. */
const LONGEST_HINT = 43;
const MOST_ROWS = 12;
const MOST_OTHERS = 4;
const GRAVITY: Health["kind"][] = ["faulty", "contains", "affected", "tolerated"];

/** By fault, then by how near the output is to overflowing, then by its size. */
export function worstFirst(layers: readonly Layer[]): Layer[] {
  const gravity = ({ health }: Layer) => GRAVITY.toReversed().indexOf(health.kind);
  // A container's output is that of its last layer, which says more.
  const isLeaf = ({ children }: Layer) => Number(children.length === 0);
  return layers.toSorted(
    (a, b) =>
      gravity(b) - gravity(a) ||
      leastHeadroom(a) - leastHeadroom(b) ||
      isLeaf(b) - isLeaf(a) ||
      largestOutput(b) - largestOutput(a),
  );
}

/** "fp32 weights, bf16 compute · 12 layers". Empty if no dtype was recorded. */
export function hintFor(layer: Layer, instances: number): string {
  const dtypes = dtypesOf(layer);
  const hint = joinParts([dtypes, troubleOf(layer)]);
  const withCount = joinParts([hint, instances > 1 && `${instances} layers`]);
  return dtypes && (withCount.length > LONGEST_HINT ? hint : withCount);
}

export function hoverFor(layer: Layer, others: readonly Layer[]): string {
  const tensors = layer.measures ? tensorsOf(layer.measures) : [];
  const rows = tensors
    .slice(0, MOST_ROWS)
    .map((it) => [it.name, shortDtype(it.dtype), describeValues(it), describeHeadroom(it) ?? ""]);
  const table = [
    row([`Step ${layer.step}`, "Dtype", "Range", "Headroom"]),
    "|:--|:--|:--|--:|",
    ...rows.map(row),
  ];
  const facts = joinParts([layer.class, dtypesOf(layer), troubleOf(layer)]);
  const unlisted = tensors.length - rows.length;
  return [
    `**${markdownText(layerTitle(layer))}** · ${markdownText(facts)}`,
    table.join("\n"),
    unlisted > 0 && `And ${counted(unlisted, "more tensor")}.`,
    others.length > 0 && markdownText(describeOthers(others)),
  ]
    .filter(Boolean)
    .join("\n\n");
}

/** A hover leaves no room between columns. */
function row(cells: string[]): string {
  return `| ${cells.map(markdownText).join("&nbsp;&nbsp; | ")} |`;
}

function describeOthers(others: readonly Layer[]): string {
  const names = others.slice(0, MOST_OTHERS).map(layerTitle).join(", ");
  const more = others.length > MOST_OTHERS ? ` and ${others.length - MOST_OTHERS} more` : "";
  return `Of the ${others.length + 1} layers on this line, this one is in most trouble, or nearest to overflow. The others: ${names}${more}.`;
}

function dtypesOf({ measures }: Layer): string {
  const compute = measures?.compute;
  const output = measures?.outputs[0]?.dtype;
  const roles = {
    weights: measures?.parameters[0]?.dtype,
    compute,
    output: output === compute ? undefined : output,
  };
  return Object.entries(roles)
    .flatMap(([role, dtype]) => (dtype ? `${shortDtype(dtype)} ${role}` : []))
    .join(", ");
}

function troubleOf(layer: Layer): string | undefined {
  const { health } = layer;
  // One NaN in the loss reaches every gradient, and saying so on every line would hide its path.
  const isBystander = "where" in health && health.where === "gradient";
  if (GRAVITY.includes(health.kind) && !isBystander) return describeHealth(health);
  const bits = leastHeadroom(layer);
  return bits < TIGHT_BITS ? `${bits.toFixed(1)} bits left` : undefined;
}

function leastHeadroom({ measures }: Layer): number {
  const bits = (measures?.outputs ?? []).flatMap((output) => headroomBits(output) ?? []);
  return Math.min(Number.MAX_VALUE, ...bits);
}

function largestOutput({ measures }: Layer): number {
  return Math.max(0, ...(measures?.outputs ?? []).flatMap(({ min = 0, max = 0 }) => [-min, max]));
}
