import type { Command } from "commander";
import type { RunFolder } from "../node/run/folder";
import { counted } from "../protocol/format";
import {
  describeFinding,
  describeOrigin,
  describeProgress,
  describeRepeats,
  describeTensor,
  joinParts,
} from "../run/describe";
import type { ProcessState } from "../run/process";
import { findingsOf, gapsOf, isError, type RunFinding, startTime } from "../run/run";
import { ExitCode, printable, printJson } from "./output";

export function addReport(program: Command): void {
  program
    .command("report")
    .description("say what went wrong in a run, from its record")
    .argument("<run>", "a run's folder, or one record in it")
    .option("--json", "print JSON")
    .action(async (path: string, { json }: { json?: boolean }) => {
      const { RunFolder } = await import("../node/run/folder"); // on need, as it loads `ws`
      const run = await RunFolder.read(path);
      if (json) printJson(asJson(run));
      else process.stdout.write(asText(run));
      process.exitCode = findingsOf(run.processes).some(isError) ? ExitCode.findings : ExitCode.ok;
    });
}

function asJson(run: RunFolder) {
  return {
    findings: findingsOf(run.processes).map(({ finding, process }) => ({
      ...finding,
      rank: finding.rank ?? process.rank,
      process: process.id,
    })),
    incidents: [],
    gaps: gapsOf(run.processes),
    problems: run.problems,
    processes: inOrder(run).map((process) => ({
      process: process.id,
      rank: process.rank,
      script: process.start?.script,
      status: run.statusOf(process),
      lastStep: process.metrics.latestStep,
      exitCode: process.end?.exitCode,
      error: process.end?.error,
    })),
  };
}

function asText(run: RunFolder): string {
  const findings = findingsOf(run.processes);
  const caveats = [
    ...gapsOf(run.processes).map(({ message }) => `Not watched: ${message}`),
    ...run.problems.map(({ message }) => `Not read: ${message}`),
  ];
  const paragraphs = [
    inOrder(run).flatMap((process) => processLines(run, process)),
    ...findings.map(findingLines),
    caveats,
    [`${tally(findings)}${caveats.length > 0 ? " in what was recorded" : ""}.`],
  ];
  const texts = paragraphs.map((lines) => lines.map(printable).join("\n"));
  return `${texts.filter(Boolean).join("\n\n")}\n`;
}

/** "1 error, 2 warnings", which tells why the exit code is what it is. */
function tally(findings: RunFinding[]): string {
  const nouns = { error: "error", warning: "warning", info: "note" };
  const parts = Object.entries(nouns).flatMap(([severity, noun]) => {
    const { length } = findings.filter(({ finding }) => finding.severity === severity);
    return length > 0 ? counted(length, noun) : [];
  });
  return parts.join(", ") || "No findings";
}

function inOrder({ processes }: RunFolder): ProcessState[] {
  return processes.sort((a, b) => a.rank - b.rank || startTime(a) - startTime(b));
}

function processLines(run: RunFolder, process: ProcessState): string[] {
  const { start, end, rank, id } = process;
  const name = `${start?.script ?? id}${run.processes.length > 1 ? `, rank ${rank}` : ""}`;
  const heading = `${name}: ${describeProgress(process, run.statusOf(process))}`;
  return [heading, ...(end?.error?.split("\n") ?? []).map((line) => `  ${line}`)];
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
