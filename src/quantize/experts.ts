// What the sizes of an MoE's token groups mean for the GPU kernels.
import { counted } from "../protocol/format";

const MOST_NAMED = 6;

/** From the cumulative ends that grouped products take. */
export function groupSizes(offsets: readonly number[]): number[] {
  return offsets.map((end, expert) => end - (offsets[expert - 1] ?? 0));
}

/** The experts whose groups are no multiple of `multiple`. The kernels let the last one pass. */
export function misfitGroups(sizes: readonly number[], multiple: number): number[] {
  return sizes.slice(0, -1).flatMap((size, expert) => (size % multiple === 0 ? [] : [expert]));
}

export function describeMisfitGroups(sizes: readonly number[], multiple: number): string | false {
  const misfits = misfitGroups(sizes, multiple).map((it) => `expert ${it} has ${sizes[it]}`);
  return (
    misfits.length > 0 &&
    `Each expert's token count must be a multiple of ${multiple}, but ${firstFew(misfits)}. On a GPU the forward pass runs, and backward fails. Pad each group with rows of zeros.`
  );
}

export function describeEmptyExperts(sizes: readonly number[]): string | false {
  const empty = sizes.flatMap((size, expert) => (size === 0 ? [String(expert)] : []));
  return (
    empty.length > 0 &&
    `${counted(empty.length, "expert")} got no tokens (${firstFew(empty)}), and so no gradient. Some PyTorch builds reject empty groups in backward.`
  );
}

function firstFew(items: string[]): string {
  const more = items.length - MOST_NAMED;
  return `${items.slice(0, MOST_NAMED).join(", ")}${more > 0 ? ` and ${more} more` : ""}`;
}
