import type { Command } from "commander";
import { DIFF_COLUMNS, isNotable, nonFiniteFirst } from "../checkpoint/diff/describe";
import type { TensorDiff } from "../checkpoint/diff/diff";
import { locate } from "../node/checkpoints/hub";
import { runJob } from "../node/tensors/run-job";
import { printable, printJson, printTable } from "./output";
import { withProgressBar } from "./progress";

export function addDiff(program: Command): void {
  program
    .command("diff")
    .description("compare two checkpoints, tensor by tensor")
    .argument("<a>", "the earlier checkpoint, or the reference")
    .argument("<b>", "the other")
    .option("--json", "print JSON")
    .action(diff);
}

async function diff(a: string, b: string, options: { json?: boolean }): Promise<void> {
  const input = { a: await locate(a), b: await locate(b) };
  const tensors: TensorDiff[] = [];
  const summary = await withProgressBar("Comparing", (onProgress) =>
    runJob("diff", input, { onProgress, onParts: (rows) => tensors.push(...rows) }),
  );
  if (options.json) {
    printJson({ ...summary, tensors });
    return;
  }
  const notable = nonFiniteFirst(tensors.filter(isNotable));
  if (notable.length > 0) {
    printTable(DIFF_COLUMNS, notable);
    process.stdout.write("\n");
  }
  const lines = summary.verdicts.map(
    (verdict, index) => (summary.nonFinite[index]?.severity === "error" ? "✖ " : "") + verdict,
  );
  process.stdout.write(`${lines.map(printable).join("\n")}\n`);
}
