import { readdirSync, statSync } from "node:fs";
import { basename } from "node:path";
import { type Command, InvalidArgumentError, Option } from "commander";
import { Failure } from "../failure";
import {
  checkCapture,
  checkInThreads,
  checkWeights,
  liveLocation,
} from "../node/tensors/check-threads";
import { runJob } from "../node/tensors/run-job";
import { RECORD_SUFFIX } from "../protocol/events";
import { FP8_RECIPES } from "../protocol/fp8-wire";
import { defaultRecipes, RECIPE_NAMES } from "../quantize/catalog";
import { parseBudget } from "../quantize/effect";
import type { Explanation } from "../quantize/explain";
import type { LayerRow } from "../quantize/model/rows";
import type { RecipeOptions } from "../quantize/recipe";
import { mostTroubled } from "../quantize/report";
import { verdict } from "../quantize/verdict";
import {
  printExplanation,
  printLayer,
  printLine,
  printModelAs,
  printRanking,
} from "./check-output";
import type { RunFlags } from "./check-run";
import { printJson } from "./output";
import { withProgressBar } from "./progress";

interface Flags extends Omit<RecipeOptions, "seed">, RunFlags {
  tensor?: string;
  stochastic?: number;
  explain?: boolean;
  dump?: string;
}

export function addCheck(program: Command): void {
  const defaults = defaultRecipes();
  const recipes = RECIPE_NAMES.map(
    (name) => `  ${name}${defaults.includes(name) ? " (default)" : ""}`,
  );
  program
    .command("check")
    .description("rank low-precision recipes on one tensor, on every layer, or on a live run")
    .argument("<path>", "a checkpoint, or the folder of a run that is training")
    .option("--tensor <name>", "the tensor, as `inspect` lists it; without it, every weight matrix")
    .option("--recipe <name>", 'a recipe to try, or "all"; may be repeated', collect)
    .option(
      "--offsets <ends>",
      "for moe: the row at which each expert ends, as in 16,48,64",
      numbers,
    )
    .option("--amax-history <values>", "for delayed: earlier steps' amax, oldest first", numbers)
    .option("--stochastic <seed>", "round stochastically", seed)
    .addOption(
      new Option("--torchao <version>", "whose MX scales to follow").choices(["0.18", "0.19"]),
    )
    .option("--explain", "say where each recipe's error lies, and how its fp8 bytes travel")
    .option("--dump <file>", "write one recipe's codes and scales as safetensors")
    .option("--budget <error>", "for a run: the gradients' error to accept (default: 10%)", budget)
    .addOption(
      new Option("--layer <name>", "for a run: only this layer").conflicts(["recipe", "markdown"]),
    )
    .option("--rank <n>", "for a run: the rank to ask", rank)
    .option("--json", "print JSON")
    .addOption(
      new Option("--markdown", "print the table of layers as Markdown").conflicts([
        "json",
        "tensor",
      ]),
    )
    .addHelpText(
      "after",
      `\nRecipes:\n${recipes.join("\n")}\n\nFor a run: ${FP8_RECIPES.join(", ")}`,
    )
    .action(check);
}

/** A run's folder may hold a checkpoint too, which is what is checked once the run is over. */
async function check(path: string, flags: Flags): Promise<void> {
  const { tensor, dump, explain, offsets, amaxHistory, stochastic, torchao } = flags;
  const isGiven = (flag: unknown) => flag !== undefined;
  const isForFile = [tensor, dump, explain, offsets, amaxHistory, stochastic, torchao].some(
    isGiven,
  );
  const isForRun = [flags.budget, flags.layer, flags.rank].some(isGiven);
  // On need, as it loads `ws`.
  const runs = !isForFile && holdsRecord(path) ? await import("./check-run") : undefined;
  const run = await runs?.runAt(path);
  if (run && runs?.isLive(run)) return runs.checkRun(run, flags);
  const over = run && runs?.runIsOver(run);
  if (isForRun) {
    const message =
      "--budget, --layer and --rank are for a run that is training, and do not go with a checkpoint's flags.";
    throw over ?? new Failure("usage", message);
  }
  if (tensor !== undefined) return checkOne(path, tensor, flags);
  await checkAll(path, flags).catch((error) => Promise.reject(over ?? error));
}

function holdsRecord(path: string): boolean {
  try {
    return (
      path.endsWith(RECORD_SUFFIX) || readdirSync(path).some((it) => it.endsWith(RECORD_SUFFIX))
    );
  } catch {
    return false; // It is no folder, and reading it as a checkpoint will say what it is.
  }
}

function budget(text: string): number {
  const found = parseBudget(text);
  if (found !== undefined) return found;
  throw new InvalidArgumentError("Give a share above zero, as in 5% or 0.05.");
}

function rank(text: string): number {
  if (/^\d+$/.test(text)) return Number(text);
  throw new InvalidArgumentError("It must be a whole number.");
}

function collect(value: string, earlier: string[] = []): string[] {
  return [...new Set([...earlier, ...(value === "all" ? RECIPE_NAMES : [value])])];
}

function numbers(text: string): number[] {
  const items = text.split(",").map((item) => item.trim());
  if (items.some((item) => item === "" || !(Number(item) >= 0 || item === "NaN"))) {
    throw new InvalidArgumentError("Give numbers from 0 up, separated by commas.");
  }
  return items.map(Number);
}

function seed(text: string): number {
  if (/^\d+$/.test(text) && Number(text) < 2 ** 32) return Number(text);
  throw new InvalidArgumentError("Give a whole number below 2^32.");
}

function recipeOptions({ offsets, amaxHistory, stochastic, torchao }: Flags): RecipeOptions {
  return { offsets, amaxHistory, seed: stochastic, torchao };
}

async function checkOne(path: string, tensor: string, flags: Flags): Promise<void> {
  const input = { location: { path }, tensor, options: recipeOptions(flags) };
  const dumping = flags.dump === undefined ? undefined : planDump(path, flags.dump, flags.recipe);
  const recipes = flags.recipe ?? defaultRecipes(input.options);
  const checked = await withProgressBar("Checking", (onProgress) =>
    checkInThreads({ ...input, recipes }, { onProgress }),
  );
  if (dumping) {
    await withProgressBar("Writing", (onProgress) =>
      runJob("dump", { ...input, ...dumping }, { onProgress }),
    );
  }
  const explanations: Explanation[] = [];
  for (const { recipe } of flags.explain ? checked.results : []) {
    explanations.push(
      await withProgressBar(recipe, (onProgress) =>
        runJob("explain", { ...input, recipe }, { onProgress }),
      ),
    );
  }

  if (flags.json) {
    const results = checked.results.map((result, index) => ({
      ...result,
      ...explanations[index],
      format: result.format.name,
    }));
    printJson({ ...checked, verdict: verdict(checked).sentence, results });
    return;
  }
  printRanking(checked);
  explanations.forEach(printExplanation);
  if (flags.dump) printLine(`\nWrote ${flags.dump}`);
}

async function checkAll(path: string, flags: Flags): Promise<void> {
  if (flags.dump !== undefined || flags.explain || flags.offsets || flags.amaxHistory) {
    throw new Failure(
      "usage",
      "--dump, --explain, --offsets and --amax-history are about one tensor. Name it with --tensor.",
    );
  }
  const input = { location: { path }, recipes: flags.recipe, options: recipeOptions(flags) };
  const rows: LayerRow[] = [];
  await withProgressBar("Checking", (onProgress) =>
    checkWeights(input, { onProgress, onParts: (found) => rows.push(...found) }),
  );
  printModelAs(flags, basename(path), { basis: "weights", rows });
}

function planDump(path: string, to: string, [recipe, ...others]: string[] = []) {
  if (recipe === undefined || others.length > 0) {
    throw new Failure("usage", "--dump writes one recipe's output. Give exactly one --recipe.");
  }
  if (isSameFile(path, to)) {
    throw new Failure(
      "usage",
      "--dump would overwrite the file being checked. Choose another name.",
    );
  }
  return { recipe, to };
}

/** By identity and not by name, because of links. */
function isSameFile(first: string, second: string): boolean {
  try {
    const [a, b] = [statSync(first, { bigint: true }), statSync(second, { bigint: true })];
    return a.dev === b.dev && a.ino === b.ino;
  } catch {
    // Reading or writing will say what is wrong with the path, if anything is.
    return false;
  }
}

/** Prints the ranking for one of a live layer's tensors, by default the most troubled, and for its products. */
export async function printLiveCheck(bytes: Uint8Array, tensor?: string): Promise<void> {
  const { tensors, note, layer } = await withProgressBar("Checking", (onProgress) =>
    checkCapture({ location: liveLocation(bytes), tensor }, { onProgress }),
  );
  const report = mostTroubled(tensors);
  if (!report) throw new Failure("no-tensors", "The layer has no tensors. Choose another layer.");
  const { outcome } = report;
  if (outcome.kind === "refused") throw new Failure(outcome.code, outcome.message);
  printRanking(outcome.check);
  for (const text of [note, report.note]) if (text) printLine(text);
  if (layer?.maps.length) printLayer(layer);
}
