import { audit } from "../../checkpoint/audit/audit";
import {
  type Checkpoint,
  type Header,
  type TensorEntry,
  tensorNamed,
  toEntry,
  toHeader,
} from "../../checkpoint/checkpoint";
import { diffCheckpoints, type TensorDiff } from "../../checkpoint/diff/diff";
import { checkpointsIn } from "../../checkpoint/open";
import { cellsAround, pictureOf } from "../../checkpoint/picture";
import { dequantized, describeScales, fits, pairScales } from "../../checkpoint/scales";
import { stepOf } from "../../checkpoint/step";
import { Failure } from "../../failure";
import { DTYPES, type Element } from "../../numeric/dtypes";
import type { Kernels } from "../../numeric/kernels";
import { type Statistics, statistics } from "../../numeric/statistics";
import { elementCount, readElements, type Tensor } from "../../numeric/tensor";
import { pieceOf } from "../../numeric/values";
import { withDisk } from "./files";
import type { JobContext } from "./job-context";
import { type Location, withCheckpoint } from "./location";

/** One worker sends the header and then every entry in order. All send pieces, in any order. */
export type ScanPart =
  | { header: Header }
  | { entry: TensorEntry; first?: Element[] }
  | { tensor: number; piece: number; of: number; statistics: Statistics };

/** Large tensors are cut into pieces of this many values, for workers to share. */
const PIECE_VALUES = 2 ** 23;

const pathOf = (location: Location) => ("path" in location ? location.path : "");

/** Workers open a checkpoint one by one, and must all find the same one. */
function changed({ name }: Checkpoint): Failure {
  return new Failure("truncated", `${name} changed while it was being read. Wait, then try again.`);
}

/** What the workers of one scan share. */
export interface Sharing {
  /** The number of the next piece that nobody has taken. */
  claims: Int32Array;
  /** The size and the count of tensors, as the first worker found them. -1 until then. */
  found: BigInt64Array;
}

function agrees({ size, tensors }: Checkpoint, { found }: Sharing): boolean {
  return [Math.ceil(size), tensors.length]
    .map(BigInt)
    .every((own, place) => [-1n, own].includes(Atomics.compareExchange(found, place, -1n, own)));
}

/** A quantized weight's codes and its real values. For any other tensor, both are itself. */
function viewsOf(
  kernels: Kernels,
  checkpoint: Checkpoint,
  name: string,
): { stored: Tensor; real: Tensor } {
  const tensor = tensorNamed(checkpoint, name);
  const pair = pairScales(checkpoint).get(name);
  return pair && fits(pair)
    ? { stored: pair.codes, real: dequantized(kernels, pair) }
    : { stored: tensor, real: tensor };
}

export const checkpointJobs = {
  /** Lists, if it is the one that `lists`; then, with `sharing`, measures the pieces that it wins. */
  scan(
    input: { location: Location; head?: number; lists: boolean; sharing?: Sharing },
    { kernels, bfloat16, progress, emit }: JobContext<ScanPart>,
  ) {
    const { location, head, lists, sharing } = input;
    withCheckpoint(location, (checkpoint) => {
      if (sharing && !agrees(checkpoint, sharing)) throw changed(checkpoint);
      if (lists) {
        const step = stepOf(checkpoint, pathOf(location));
        emit({ header: { ...toHeader(checkpoint), step } });
        const scaled = pairScales(checkpoint);
        checkpoint.tensors.forEach((tensor, index) => {
          const entry = toEntry(tensor);
          const pair = scaled.get(tensor.name);
          if (pair && fits(pair)) entry.scales = describeScales(pair);
          const first =
            head === undefined || tensor.absent ? undefined : readElements(tensor, 0, head);
          emit({ entry, first }, index === checkpoint.tensors.length - 1);
        });
      }
      if (!sharing) return;

      const { claims } = sharing;
      let claimed = Atomics.add(claims, 0, 1);
      let next = 0;
      // Progress is counted from the pieces that arrive. This only lets finished ones go out.
      const tick = () => progress(0);
      checkpoint.tensors.forEach((tensor, index) => {
        if (tensor.absent) return;
        const count = elementCount(tensor.shape);
        // The sum of 64-bit integers is exact only in one piece.
        const size =
          tensor.dtype.kind === "integer" && tensor.dtype.bits === 64 ? count : PIECE_VALUES;
        const pieces = count > size ? Math.ceil(count / size) : 1;
        for (; claimed < next + pieces; claimed = Atomics.add(claims, 0, 1)) {
          const piece = claimed - next;
          const values = pieceOf(tensor, piece * size, Math.min(size, count - piece * size));

          const measured =
            tensor.dtype === DTYPES.bfloat16
              ? bfloat16.statistics(kernels, values, tick)
              : statistics(kernels, values, tick);
          emit({ tensor: index, piece, of: pieces, statistics: measured });
        }
        next += pieces;
      });
    });
  },

  audit(
    input: {
      location: Location;
      seen: Header;
      statistics: (Statistics | undefined)[];
      step?: number;
      dtype?: string;
      model?: Location;
    },
    { kernels }: JobContext,
  ) {
    const { location, seen, step = seen.step, dtype } = input;
    return withCheckpoint(location, (checkpoint) => {
      if (checkpoint.size !== seen.size || checkpoint.tensors.length !== seen.count)
        throw changed(checkpoint);
      const run = (model?: Checkpoint) =>
        audit(kernels, checkpoint, input.statistics, { step, dtype, model });
      return input.model ? withCheckpoint(input.model, run) : run();
    });
  },

  diff(input: { a: Location; b: Location }, { kernels, progress, emit }: JobContext<TensorDiff>) {
    return withCheckpoint(input.a, (a) =>
      withCheckpoint(input.b, (b) => {
        const { tensors, summary } = diffCheckpoints(kernels, a, b, progress);
        for (const tensor of tensors) emit(tensor);
        return summary;
      }),
    );
  },

  step(input: { path: string }, _context: JobContext) {
    return withCheckpoint(input, (checkpoint) => stepOf(checkpoint, input.path));
  },

  picture(input: { location: Location; tensor: string }, { kernels, progress }: JobContext) {
    return withCheckpoint(input.location, (checkpoint) =>
      pictureOf(kernels, viewsOf(kernels, checkpoint, input.tensor).real, progress),
    );
  },

  cells(input: { location: Location; tensor: string; index: number }, { kernels }: JobContext) {
    return withCheckpoint(input.location, (checkpoint) => {
      const { stored, real } = viewsOf(kernels, checkpoint, input.tensor);
      return cellsAround(stored, real, input.index);
    });
  },

  /** Relative paths. A file is its own one checkpoint. */
  find(input: { path: string }, _context: JobContext) {
    return withDisk((disk) => {
      const found = disk.open(input.path);
      return "files" in found ? checkpointsIn(found) : ["."];
    });
  },
};
