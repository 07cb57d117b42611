import { type Command, InvalidArgumentError } from "commander";
import { type Audited, isClean, lastClean } from "../checkpoint/audit/series";
import { verdictOn } from "../checkpoint/audit/verdict";
import { findDtype } from "../checkpoint/dtype-names";
import { Failure } from "../failure";
import { auditCheckpoint, auditSeries, findCheckpoints } from "../node/checkpoints/audit";
import { scanCheckpoint } from "../node/checkpoints/scan";
import { DTYPES } from "../numeric/dtypes";
import { shortDtype } from "../protocol/format";
import { ExitCode, printable, printJson } from "./output";
import { withProgressBar } from "./progress";

interface Options {
  dtype?: string;
  step?: number;
  model?: string;
  json?: boolean;
}

export function addAudit(program: Command): void {
  program
    .command("audit")
    .description("say whether checkpoints are safe to resume from, and which is the last clean one")
    .argument("<paths...>", "checkpoints, or folders of them")
    .option("--dtype <dtype>", "the dtype that weights must have past step 0", parseDtype)
    .option("--step <n>", "the step, for a checkpoint that does not give it", parseStep)
    .option("--model <path>", "the weights that an offload folder was made from")
    .option("--json", "print JSON")
    .action(audit);
}

function parseDtype(text: string): string {
  const dtype =
    Object.values(DTYPES).find(({ name }) => shortDtype(name) === text) ??
    findDtype(text.replace(/^torch\./, ""));
  if (dtype?.kind === "float") return dtype.name;
  throw new InvalidArgumentError("It must be a float dtype, such as bfloat16 or fp32.");
}

function parseStep(text: string): number {
  if (/^\d{1,15}$/.test(text)) return Number(text);
  throw new InvalidArgumentError("It must be a whole number.");
}

async function audit(given: string[], { dtype, step, model, json }: Options): Promise<void> {
  const paths = new Set<string>();
  for (const path of given) {
    if (path.startsWith("hf://")) {
      throw new Failure(
        "unsupported",
        `An audit reads every value. Download ${path}, and give its folder.`,
      );
    }
    const found = await findCheckpoints(path);
    for (const each of found.length > 0 ? found : [path]) paths.add(each);
  }
  const settings = { dtype, step, model: model === undefined ? undefined : { path: model } };
  // Or a mistake in it would be blamed on each checkpoint.
  if (settings.model) await scanCheckpoint(settings.model);

  const [only = ""] = paths;
  const series = await withProgressBar<Audited[]>("Auditing", async (onProgress) =>
    paths.size > 1
      ? auditSeries([...paths], settings, { onProgress })
      : [await auditCheckpoint({ path: only }, settings, { onProgress })],
  );
  if (json) {
    printJson({
      findings: series.flatMap(({ findings }) => findings),
      checkpoints: series.map((it) => ({
        path: it.path,
        step: it.step,
        clean: isClean(it),
        verdict: verdictOn(it.findings).words,
      })),
      lastClean: lastClean(series)?.path ?? null,
    });
  } else printSeries(series);
  const hasError = series.some(({ findings }) => findings.some((it) => it.severity === "error"));
  if (hasError) process.exitCode = ExitCode.findings;
}

function printSeries(series: Audited[]): void {
  const lines = series.flatMap(({ path, step, findings }) => [
    `${path}${step === undefined ? "" : ` (step ${step})`}: ${verdictOn(findings).words}`,
    ...findings.flatMap(({ severity, kind, message, fix }) => [
      `  ${severity} ${kind}: ${message}`,
      `    ${fix}`,
    ]),
  ]);
  if (series.length > 1) {
    const last = lastClean(series);
    lines.push("", last ? `The last clean checkpoint is ${last.path}` : "None of them is clean.");
    const sound = series.findLast(({ findings }) =>
      isClean({ findings: findings.filter(({ kind }) => kind !== "weights-only") }),
    );
    if (sound && sound !== last) lines.push(`The last with sound weights is ${sound.path}`);
  }
  process.stdout.write(`${lines.map(printable).join("\n")}\n`);
}
