import { join } from "node:path";
import { type Command, InvalidArgumentError, Option } from "commander";
import { exportReport, exportTrace } from "../node/run/export";
import { coverageOfRun, type RunSource, storyOfRun } from "../node/run/source";
import { runProgress, runTitle } from "../node/run/title";
import { counted } from "../protocol/format";
import { type Coverage, describeCoverage, gapsOf } from "../run/coverage";
import {
  describeFinding,
  describeLane,
  describeOrigin,
  describeProgress,
  describeRepeats,
  describeTensor,
  joinParts,
} from "../run/describe";
import { formatDuration } from "../run/duration";
import { groupBy } from "../run/incidents/attempts";
import {
  describeConsequences,
  describeGoodput,
  describeIncident,
  describeOutcome,
  STAGE_NAMES,
} from "../run/incidents/describe";
import type { Incident } from "../run/incidents/incident";
import type { ProcessState } from "../run/process";
import { findingsOf, isError, type RunFinding, startTime } from "../run/run";
import { recoveryVerdict } from "../run/verification";
import { ExitCode, printable, printJson } from "./output";
import { curvesJson, layersJson } from "./report-measures";

/** Beyond this many, the processes that fared alike share a line. */
const LISTED_PROCESSES = 16;
const LISTED_RUNS = 8;

interface Flags {
  json?: boolean;
  curves?: boolean;
  layers?: boolean;
  html?: string;
  trace?: string;
  run?: number;
}

export function addReport(program: Command): void {
  program
    .command("report")
    .description("say what went wrong in a run, from its record")
    .argument("[run]", "a run's folder, one record, or a folder of runs (default: the latest run)")
    .option("--run <n>", "where several jobs used the folder, the nth and not the latest", parseRun)
    .option("--json", "print JSON")
    .addOption(addsToJson("--curves", "the loss, the gradient norm and the loss scale"))
    .addOption(addsToJson("--layers", "each layer's dtypes and ranges"))
    .option("--html <file>", "also write a self-contained HTML report with the timeline")
    .option("--trace <file>", "also write a trace for ui.perfetto.dev")
    .action(async (given: string | undefined, flags: Flags) => {
      const { json, html, trace, run: number } = flags;
      const { RunFolder } = await import("../node/run/folder"); // on need, as it loads `ws`
      const { runOrLatest } = await import("../node/run/latest");
      const path = await runOrLatest(given);
      if (path !== given && !json) process.stdout.write(`Latest run: ${printable(path)}\n\n`);
      const folder = await RunFolder.read(path);
      const run = folder.numbered(number);
      const runs = [...folder.earlier, folder];
      if (html !== undefined) await exportReport(run, html, join(__dirname, "webview"));
      if (trace !== undefined) await exportTrace(run, trace);
      const hasError = findingsOf(run.processes).some(isError);
      const error = hasError ? undefined : whyUnjudged(coverageOfRun(run));
      if (json)
        printJson({
          error,
          folder: folder.key,
          ...asJson(run),
          runs: runs.map((it) => runJson(it, runs, run)),
          curves: flags.curves && curvesJson(run.processes),
          layers: flags.layers && layersJson(run.processes),
        });
      else process.stdout.write(asText(run, runs));
      if (error && !json) process.stderr.write(`ulpscope: ${printable(error.message)}\n`);
      process.exitCode = hasError ? ExitCode.findings : error ? ExitCode.failed : ExitCode.ok;
    });
}

function addsToJson(flag: string, what: string): Option {
  return new Option(flag, `print JSON that also has ${what}`).implies({ json: true });
}

function parseRun(text: string): number {
  if (/^[1-9]\d*$/.test(text)) return Number(text);
  throw new InvalidArgumentError("It must be a whole number from 1.");
}

/** Exit code 0 would call a run healthy of which no step was checked. */
function whyUnjudged(coverage: Coverage): { code: string; message: string } | undefined {
  const { watched, reasons } = coverage;
  if (watched === "all" || watched === "some") return undefined;
  const message = `${describeCoverage(coverage)}, so this run's health is unknown. ${reasons.join(" ")}`;
  return { code: watched === "none" ? "nothing-watched" : "no-step-yet", message };
}

function runJson(run: RunSource, runs: RunSource[], shown: RunSource) {
  return {
    run: runs.indexOf(run) + 1,
    reported: run === shown,
    processes: run.processes.map(({ id }) => id),
    errors: findingsOf(run.processes).filter(isError).length,
  };
}

function asJson(run: RunSource) {
  const { incidents, goodput } = storyOfRun(run);
  return {
    findings: findingsOf(run.processes).map(({ finding, process, ranks }) => ({
      ...finding,
      rank: finding.rank ?? process.rank,
      ranks,
      replica: process.replica,
      process: process.id,
    })),
    incidents: incidents.map(incidentJson),
    goodput: goodput ?? null,
    watched: coverageOfRun(run).watched,
    gaps: gapsOf(run.processes),
    problems: run.problems,
    processes: inOrder(run).map((process) => ({
      process: process.id,
      rank: process.rank,
      replica: process.replica,
      script: process.start?.script,
      status: run.statusOf(process),
      lastStep: process.metrics.latestStep,
      finishedSteps: process.nextStep,
      exitCode: process.end?.exitCode,
      error: process.end?.error,
      cancelled: process.isCancelled || undefined,
    })),
  };
}

function incidentJson(incident: Incident) {
  const { process, losses, finding, verification, downtimeSeconds, ...plain } = incident;
  const link = (it: Incident["finding"]) => it && { process: it.process.id, id: it.id };
  return {
    ...plain,
    downtimeSeconds: Number(downtimeSeconds.toFixed(3)),
    replica: process.replica,
    process: process.id,
    finding: link(finding),
    verification: verification && { ...verification, finding: link(verification.finding) },
  };
}

function asText(run: RunSource, runs: RunSource[]): string {
  const { incidents, goodput } = storyOfRun(run);
  const findings = findingsOf(run.processes);
  const coverage = coverageOfRun(run);
  const heading = describeCoverage(coverage);
  const caveats = [
    ...coverage.lesser.map((message) => `Not watched: ${message}`),
    ...run.problems.map(({ message }) => `Not read: ${message}`),
  ];
  const paragraphs = [
    processLines(run),
    heading ? [`${heading}:`, ...coverage.reasons.map((reason) => `  ${reason}`)] : [],
    ...findings.map(findingLines),
    ...incidents.map(incidentLines),
    caveats,
    goodput && (incidents.length > 0 || goodput.fraction < 1)
      ? [`${describeGoodput(goodput)}.`]
      : [],
    otherRunLines(run, runs),
    [conclusion(findings, incidents, coverage, caveats.length > 0)],
  ];
  const texts = paragraphs.map((lines) => lines.map(printable).join("\n"));
  return `${texts.filter(Boolean).join("\n\n")}\n`;
}

function otherRunLines(shown: RunSource, runs: RunSource[]): string[] {
  if (runs.length < 2) return [];
  const lines = runs.flatMap((run, index) => {
    if (run === shown) return [];
    const errors = findingsOf(run.processes).filter(isError).length;
    const state = joinParts([runProgress(run), errors && counted(errors, "error")]);
    return `  --run ${index + 1}  ${runTitle(run)}: ${state}`;
  });
  const heading = `This is run ${runs.indexOf(shown) + 1} of ${runs.length} in this folder.`;
  return [`${heading} To report another:`, ...lines.slice(-LISTED_RUNS)];
}

function conclusion(
  findings: RunFinding[],
  incidents: Incident[],
  coverage: Coverage,
  hasCaveats: boolean,
): string {
  const heading = describeCoverage(coverage);
  if (!heading) return `${tally(findings, incidents)}${hasCaveats ? " in what was recorded" : ""}.`;
  if (coverage.watched === "some") {
    return `${heading}. In the others: ${tally(findings, incidents).toLowerCase()}.`;
  }
  if (findings.length > 0) return `${heading}. Outside the steps: ${tally(findings, incidents)}.`;
  return `${heading}.${incidents.length > 0 ? ` ${counted(incidents.length, "incident")}.` : ""}`;
}

/** "1 error, 2 warnings", which tells why the exit code is what it is. */
function tally(findings: RunFinding[], incidents: Incident[]): string {
  const nouns = { error: "error", warning: "warning", info: "note" };
  const parts = Object.entries(nouns).flatMap(([severity, noun]) => {
    const { length } = findings.filter(({ finding }) => finding.severity === severity);
    return length > 0 ? counted(length, noun) : [];
  });
  const found = parts.join(", ") || "No findings";
  return incidents.length > 0 ? `${found}, and ${counted(incidents.length, "incident")}` : found;
}

function inOrder({ processes }: RunSource): ProcessState[] {
  return processes.toSorted(
    (a, b) =>
      (a.replica ?? "").localeCompare(b.replica ?? "") ||
      a.rank - b.rank ||
      startTime(a) - startTime(b),
  );
}

function processLines(run: RunSource): string[] {
  const processes = inOrder(run);
  const { incidents, replicas } = storyOfRun(run);
  const ranks = new Set(replicas.flat().flatMap((attempt) => attempt.processes));
  const isToldLater = incidents.some(({ verification }) => verification);
  const progressOf = (process: ProcessState) => describeProgress(process, run.statusOf(process));
  const keyOf = processes.length > LISTED_PROCESSES ? progressOf : (it: ProcessState) => it;
  return groupBy<ProcessState>(processes, keyOf).flatMap((alike) => {
    const [process] = alike as [ProcessState];
    const role = ranks.has(process) ? describeLane(process) : "launcher";
    const lane = processes.length > 1 ? `, ${role}` : "";
    const more = alike.length > 1 ? ` and ${counted(alike.length - 1, "other")}` : "";
    const heading = `${process.start?.script ?? process.id}${lane}${more}: ${progressOf(process)}`;
    const verdict = recoveryVerdict(process.verifications)?.message;
    const details = [
      ...((process.hasEndedBadly && process.end?.error?.split("\n")) || []),
      ...(verdict && !isToldLater ? [verdict] : []),
    ];
    return [heading, ...details.map((line) => `  ${line}`)];
  });
}

function incidentLines(incident: Incident): string[] {
  const { stages, verification, time } = incident;
  const details = [
    describeOutcome(incident),
    ...stages.map(({ stage, text, file, line, time: at }) => {
      const when = stage === "cause" ? "" : `+${formatDuration(at - time)}`;
      const where = file === undefined ? "" : ` (${file}${line === undefined ? "" : `:${line}`})`;
      return `${STAGE_NAMES[stage].padEnd(15)} ${when.padStart(12)}  ${text}${where}`;
    }),
    ...describeConsequences(incident),
    ...(verification ? [verification.message] : []),
  ];
  return [`incident: ${describeIncident(incident)}`, ...details.map((detail) => `  ${detail}`)];
}

function findingLines({ finding, process }: RunFinding): string[] {
  const { severity, file, line, message, consequences, evidence, fix } = finding;
  const what = `${severity}: ${describeFinding(finding)}`;
  const details = [
    file && (line === undefined ? file : `${file}:${line}`),
    message,
    ...consequences,
    describeRepeats(finding),
    ...evidence.map((tensor) => `  ${tensor.name}: ${describeTensor(tensor)}`),
    `Fix: ${fix}`,
  ];
  return [
    joinParts([what, describeOrigin(finding, process)]),
    ...details.filter(Boolean).map((detail) => `  ${detail}`),
  ];
}
