import { type Checkpoint, tensorNamed } from "../../checkpoint/checkpoint";
import { Failure } from "../../failure";
import type { Share } from "../../numeric/scan";
import { byteLength, stage, type Tensor } from "../../numeric/tensor";
import { amaxHistory, capturedLayer, isOperandOnly } from "../../protocol/captured-layer";
import { defaultRecipes, recipeNamed, recipesNamed } from "../../quantize/catalog";
import { checkShare } from "../../quantize/check";
import { dumpQuantized } from "../../quantize/dump";
import { explain } from "../../quantize/explain";
import { rankLayer } from "../../quantize/layer/rank";
import { type LayerRow, rowOfWeight, WEIGHT_RECIPES } from "../../quantize/model/rows";
import { storedLayers } from "../../quantize/model/stored-layers";
import type { RecipeOptions } from "../../quantize/recipe";
import { inStepOrder, reportOn } from "../../quantize/report";
import { withFileSink } from "./files";
import type { JobContext } from "./job-context";
import { type Location, withCheckpoint } from "./location";

interface OneTensor {
  location: Location;
  tensor: string;
  options?: RecipeOptions;
}

export const checkJobs = {
  /** One thread's part of a check. `checkInThreads` puts the parts together. */
  checkShare(
    input: OneTensor & { recipes: readonly string[]; share: Share },
    { kernels, progress }: JobContext,
  ) {
    const recipes = recipesNamed(input.recipes, input.options);
    return withCheckpoint(input.location, (checkpoint) =>
      checkShare(kernels, tensorNamed(checkpoint, input.tensor), recipes, input.share, progress),
    );
  },

  dump(input: OneTensor & { recipe: string; to: string }, { kernels, progress }: JobContext) {
    const recipe = recipeNamed(input.recipe, input.options);
    withCheckpoint(input.location, (checkpoint) => {
      const tensor = tensorNamed(checkpoint, input.tensor);
      withFileSink(input.to, (write) => dumpQuantized(kernels, tensor, recipe, write, progress));
    });
  },

  explain(input: OneTensor & { recipe: string }, { kernels, progress }: JobContext) {
    return withCheckpoint(input.location, (checkpoint) => {
      const tensor = tensorNamed(checkpoint, input.tensor);
      const options = { ...optionsFor(checkpoint, input.location, tensor), ...input.options };
      return explain(kernels, tensor, recipeNamed(input.recipe, options), progress);
    });
  },

  /** Checks one tensor, or all of a live layer's, with the default recipes or with those given. */
  report(
    input: { location: Location; tensor?: string; recipes?: readonly string[] },
    { kernels, progress }: JobContext,
  ) {
    return withCheckpoint(input.location, (checkpoint) => {
      const tensors =
        input.tensor === undefined
          ? inStepOrder(checkpoint.tensors.filter(({ name }) => !isOperandOnly(name)))
          : [tensorNamed(checkpoint, input.tensor)];
      const recipesFor = (tensor: Tensor) => {
        const options = optionsFor(checkpoint, input.location, tensor);
        // A tensor that is fp8 already is also checked as it is, which shows how its bytes travel.
        const asStored = /^float8_e[45]/.test(tensor.dtype.name)
          ? [`cast:${tensor.dtype.name}`]
          : [];
        return recipesNamed(input.recipes ?? [...asStored, ...defaultRecipes(options)], options);
      };
      return {
        metadata: checkpoint.metadata,
        reports: reportOn(kernels, tensors, recipesFor, progress),
      };
    });
  },

  /** Ranks training recipes on a live layer's products. Gives nothing for other tensors. */
  rankLayer(input: { location: Location; only?: string }, { kernels, progress }: JobContext) {
    return withCheckpoint(input.location, (capture) => {
      const layer = capturedLayer(capture.metadata);
      return layer && rankLayer(kernels, capture, layer, progress, input.only);
    });
  },

  /** Emits a row for each weight matrix in this thread's share. */
  checkWeights(
    input: {
      location: Location;
      recipes?: readonly string[];
      options?: RecipeOptions;
      share: Share;
    },
    { kernels, progress, emit }: JobContext<LayerRow>,
  ) {
    const recipes = recipesNamed(input.recipes ?? WEIGHT_RECIPES, input.options);
    withCheckpoint(input.location, (checkpoint) => {
      const weights = storedLayers(checkpoint);
      if (weights.length === 0) {
        throw new Failure(
          "no-weights",
          `${checkpoint.name} holds no floating-point weight matrix. Check one of its tensors by name instead.`,
        );
      }
      // Dealt out largest first, so that the shares come out about equal.
      const own = weights
        .sort((a, b) => byteLength(b.tensor) - byteLength(a.tensor))
        .filter((_, index) => index % input.share.of === input.share.index);
      const total = own.reduce((sum, { tensor }) => sum + byteLength(tensor), 0) || 1;
      let done = 0;
      for (const layer of own) {
        const from = done;
        done += byteLength(layer.tensor) / total;
        emit(rowOfWeight(kernels, layer, recipes, stage(progress, from, done)));
      }
    });
  },
};

/** A live capture knows its tensors' history. A file's metadata is its author's, and may be anything. */
function optionsFor({ metadata }: Checkpoint, location: Location, { name }: Tensor): RecipeOptions {
  const layer = "bytes" in location ? capturedLayer(metadata) : undefined;
  return layer ? { amaxHistory: amaxHistory(layer, name) } : {};
}
