import { statSync } from "node:fs";
import type { Command } from "commander";
import { Failure } from "../failure";
import { runJob } from "../node/tensors/run-job";
import { formatNumber, formatShape, formatShare, shortDtype } from "../protocol/format";
import { DEFAULT_RECIPES, RECIPES } from "../quantize/catalog";
import type { RecipeResult, TensorCheck } from "../quantize/check";
import { mostTroubled } from "../quantize/report";
import { formatError, formatSqnr, nonFiniteEffects, verdict } from "../quantize/verdict";
import { type Column, printable, printJson, printTable } from "./output";
import { withProgressBar } from "./progress";

interface Options {
  tensor: string;
  recipe?: string[];
  dump?: string;
  json?: boolean;
}

export function addCheck(program: Command): void {
  const recipes = RECIPES.map(
    ({ name }) => `  ${name}${DEFAULT_RECIPES.includes(name) ? " (default)" : ""}`,
  );
  program
    .command("check")
    .description("rank low-precision recipes on one tensor")
    .argument("<path>", "a safetensors file")
    .requiredOption("--tensor <name>", "the tensor, as `inspect` lists it")
    .option("--recipe <name>", "a recipe to try; may be repeated", collect)
    .option("--dump <file>", "write one recipe's codes and scales as safetensors")
    .option("--json", "print JSON")
    .addHelpText("after", `\nRecipes:\n${recipes.join("\n")}`)
    .action(check);
}

function collect(value: string, earlier: string[] = []): string[] {
  return earlier.includes(value) ? earlier : [...earlier, value];
}

async function check(path: string, { tensor, recipe, dump, json }: Options): Promise<void> {
  const location = { path };
  const dumping = dump === undefined ? undefined : planDump(path, dump, recipe);
  const checked = await withProgressBar("Checking", (onProgress) =>
    runJob("check", { location, tensor, recipes: recipe ?? DEFAULT_RECIPES }, { onProgress }),
  );
  if (dumping) {
    await withProgressBar("Writing", (onProgress) =>
      runJob("dump", { location, tensor, ...dumping }, { onProgress }),
    );
  }

  if (json) {
    const results = checked.results.map((result) => ({ ...result, format: result.format.name }));
    printJson({ ...checked, verdict: verdict(checked).sentence, results });
    return;
  }
  printRanking(checked);
  if (dump) printLine(`\nWrote ${printable(dump)}`);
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

/** Prints the ranking for one of a live layer's tensors: by default, the most troubled. */
export async function printLiveCheck(bytes: Uint8Array, tensor?: string): Promise<void> {
  const location = { name: "The layer's capture", bytes };
  const { metadata, reports } = await withProgressBar("Checking", (onProgress) =>
    runJob("report", { location, tensor }, { onProgress }),
  );
  const report = mostTroubled(reports);
  if (!report) throw new Failure("no-tensors", "The layer has no tensors. Choose another layer.");
  const { name, outcome } = report;
  if (outcome.kind === "refused") throw new Failure(outcome.code, outcome.message);
  printRanking(outcome.check);
  for (const note of [metadata.get("note"), metadata.get(`note:${name}`)]) {
    if (note) printLine(printable(note));
  }
}

const COLUMNS: Column<RecipeResult>[] = [
  { title: "Recipe", cell: (result) => result.recipe },
  { title: "SQNR", cell: formatSqnr, align: "right" },
  { title: "RMS error", cell: formatError, align: "right" },
  { title: "Worst error", cell: (result) => formatNumber(result.worstError), align: "right" },
  { title: "Underflow", cell: (result) => formatShare(result.underflow), align: "right" },
  { title: "Saturation", cell: (result) => formatShare(result.saturation), align: "right" },
];

function printRanking(checked: TensorCheck): void {
  const { name, dtype, shape, statistics, results } = checked;
  const largest = `max |x| ${formatNumber(statistics.absmax ?? 0)}`;
  printLine(`${printable(name)}: ${shortDtype(dtype)} ${formatShape(shape)}, ${largest}\n`);
  printTable(COLUMNS, results);
  printLine(`\n${verdict(checked).sentence}`);

  const effects = nonFiniteEffects(checked);
  if (effects.length > 0) printLine("With them left in:");
  for (const { recipes, effect } of effects) printLine(`  ${recipes}: ${effect}`);
}

function printLine(text: string): void {
  process.stdout.write(`${text}\n`);
}
