import { tensorNamed } from "../../checkpoint/checkpoint";
import { DEFAULT_RECIPES, recipeNamed } from "../../quantize/catalog";
import { checkTensor } from "../../quantize/check";
import { dumpQuantized } from "../../quantize/dump";
import { inStepOrder, reportOn } from "../../quantize/report";
import { withFileSink } from "./files";
import type { JobContext } from "./job-context";
import { type Location, withCheckpoint } from "./location";

export const checkJobs = {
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
