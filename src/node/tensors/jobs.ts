// The work that runs in a worker thread. Inputs, parts and results must be plain data.
import { type Checkpoint, type Listing, tensorNamed, toListing } from "../../checkpoint/checkpoint";
import { openCheckpoint } from "../../checkpoint/open";
import { memorySource } from "../../checkpoint/source";
import type { Element } from "../../numeric/dtypes";
import type { Kernels } from "../../numeric/kernels";
import { type Statistics, statistics } from "../../numeric/statistics";
import { byteLength, type Progress, readElements, stage } from "../../numeric/tensor";
import { DEFAULT_RECIPES, recipeNamed } from "../../quantize/catalog";
import { checkTensor } from "../../quantize/check";
import { dumpQuantized } from "../../quantize/dump";
import { inStepOrder, reportOn } from "../../quantize/report";
import { withFileSink, withFileSource } from "./files";

/** Where a checkpoint is: on disk, or in memory as a live layer's is. */
export type Location = { path: string } | { name: string; bytes: Uint8Array };

export interface JobContext<Part = never> {
  kernels: Kernels;
  progress: Progress;
  /** Hands over a piece of the answer while the job goes on. */
  emit(part: Part): void;
}

export interface TensorDetails {
  statistics?: Statistics;
  first?: Element[];
}

/** The listing comes first, then each tensor's details in the listing's order. */
export type InspectPart = { listing: Listing } | { details: TensorDetails };

function withCheckpoint<Result>(location: Location, use: (checkpoint: Checkpoint) => Result) {
  return "path" in location
    ? withFileSource(location.path, (source) => use(openCheckpoint(source)))
    : use(openCheckpoint(memorySource(location.name, location.bytes)));
}

export const jobs = {
  inspect(
    input: { location: Location; stats: boolean; head?: number },
    { kernels, progress, emit }: JobContext<InspectPart>,
  ) {
    withCheckpoint(input.location, (checkpoint) => {
      emit({ listing: toListing(checkpoint) });
      if (!input.stats && input.head === undefined) return;
      let done = 0;
      for (const tensor of checkpoint.tensors) {
        const from = done;
        done += byteLength(tensor) / checkpoint.size;
        const details = {
          statistics: input.stats
            ? statistics(kernels, tensor, stage(progress, from, done))
            : undefined,
          first: input.head === undefined ? undefined : readElements(tensor, 0, input.head),
        };
        emit({ details });
      }
    });
  },

  check(
    input: { location: Location; tensor: string; recipes: readonly string[] },
    { kernels, progress }: JobContext,
  ) {
    const recipes = input.recipes.map(recipeNamed);
    return withCheckpoint(input.location, (checkpoint) =>
      checkTensor(kernels, tensorNamed(checkpoint, input.tensor), recipes, progress),
    );
  },

  dump(
    input: { location: Location; tensor: string; recipe: string; to: string },
    { kernels, progress }: JobContext,
  ) {
    const recipe = recipeNamed(input.recipe);
    withCheckpoint(input.location, (checkpoint) => {
      const tensor = tensorNamed(checkpoint, input.tensor);
      withFileSink(input.to, (write) => dumpQuantized(kernels, tensor, recipe, write, progress));
    });
  },

  /** Checks one tensor, or all of a live layer's, with the default recipes. */
  report(input: { location: Location; tensor?: string }, { kernels, progress }: JobContext) {
    return withCheckpoint(input.location, (checkpoint) => {
      const tensors =
        input.tensor === undefined
          ? inStepOrder(checkpoint.tensors)
          : [tensorNamed(checkpoint, input.tensor)];
      const reports = reportOn(kernels, tensors, DEFAULT_RECIPES.map(recipeNamed), progress);
      return { metadata: checkpoint.metadata, reports };
    });
  },
};
