import { elementCount } from "../../numeric/tensor";
import { shortDtype } from "../../protocol/format";
import { describeEmptyExperts, describeMisfitGroups, groupSizes } from "../experts";
import { type Layout, multipliersFrom, type RecipeFamily } from "../recipe";
import { amaxToPowerOfTwoScale, E4M3_FORMATS } from "../torchao";

/** torchao's jagged scales, for an MoE's weight gradient: one for each expert and column. */
export const moe: RecipeFamily = ({ offsets }) =>
  E4M3_FORMATS.map((format) => ({
    name: `moe:${format.name}`,
    label: `${shortDtype(format.name)} per expert`,
    format,
    overflow: "saturate",
    onNonFinite: () => "Its column reads back as NaN in all the rows of its expert.",
    scaling: {
      grain: { kind: "expert", offsets },
      scalesFor: (peaks) => multipliersFrom(peaks, (amax) => amaxToPowerOfTwoScale(format, amax)),
    },
    objection: (tensor) => objectionTo(tensor, offsets),
    caveats({ shape }) {
      const sizes = groupSizes(offsets ?? []);
      const columns = shape.at(-1) ?? 1;
      return [
        describeMisfitGroups(sizes, 16),
        describeEmptyExperts(sizes),
        columns % 16 !== 0 &&
          `torchao needs a last dimension that is a multiple of 16, and this one is ${columns}.`,
      ];
    },
  }));

function objectionTo({ shape }: Layout, offsets?: readonly number[]): string | undefined {
  if (!offsets) {
    if (shape.length === 3) return undefined;
    return "it needs the row at which each expert's tokens end. Give them as in --offsets 16,48,64";
  }
  if (groupSizes(offsets).some((size) => !Number.isInteger(size) || size < 0)) {
    return "the offsets must be whole numbers that never fall. Give the running total of rows after each expert";
  }
  const rows = elementCount(shape.slice(0, -1));
  const last = offsets.at(-1) ?? 0;
  if (last === rows) return undefined;
  const cost = last < rows ? ", so torchao would leave the rest uninitialised" : "";
  return `the offsets end at ${last} and the tensor has ${rows} rows${cost}. End them at ${rows}`;
}
