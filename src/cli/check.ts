import { statSync } from "node:fs";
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
import { defaultRecipes, RECIPE_NAMES } from "../quantize/catalog";
import type { Explanation } from "../quantize/explain";
import type { LayerRow } from "../quantize/model/rows";
import { type ModelTable, tableAsJson, tableAsMarkdown, worstFirst } from "../quantize/model/table";
import type { RecipeOptions } from "../quantize/recipe";
import { mostTroubled } from "../quantize/report";
import { verdict } from "../quantize/verdict";
import { printExplanation, printLayer, printLine, printModel, printRanking } from "./check-output";
import { printJson } from "./output";
import { withProgressBar } from "./progress";

interface Flags extends Omit<RecipeOptions, "seed"> {
  tensor?: string;
  recipe?: string[];
  stochastic?: number;
  explain?: boolean;
  dump?: string;
  json?: boolean;
  markdown?: boolean;
}

export function addCheck(program: Command): void {
  const defaults = defaultRecipes();
  const recipes = RECIPE_NAMES.map(
    (name) => `  ${name}${defaults.includes(name) ? " (default)" : ""}`,
  );
  program
    .command("check")
    .description("rank low-precision recipes on one tensor, or on every layer")
    .argument("<path>", "a checkpoint")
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
    .option("--json", "print JSON")
    .addOption(
      new Option("--markdown", "print the table of layers as Markdown").conflicts([
        "json",
        "tensor",
      ]),
    )
    .addHelpText("after", `\nRecipes:\n${recipes.join("\n")}`)
    .action((path: string, flags: Flags) =>
      flags.tensor === undefined ? checkAll(path, flags) : checkOne(path, flags.tensor, flags),
    );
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
  // Threads finish in any order, and equal rows should not.
  rows.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const table: ModelTable = { basis: "weights", rows: worstFirst(rows) };
  if (flags.json) process.stdout.write(tableAsJson(table));
  else if (flags.markdown) process.stdout.write(tableAsMarkdown(basename(path), table));
  else printModel(table);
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
