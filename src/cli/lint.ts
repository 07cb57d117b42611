import { createRequire } from "node:module";
import type { Command } from "commander";
import { Failure } from "../failure";
import { counted } from "../protocol/format";
import type * as Linter from "../server/lint-paths";
import { ExitCode, printable, printJson } from "./output";

interface Options {
  json?: boolean;
  strict?: boolean;
  ignore: string[];
}

export function addLint(program: Command): void {
  program
    .command("lint")
    .description("find precision hazards in Python, DeepSpeed JSON and Accelerate YAML")
    .argument("<path...>", "files, or folders to search")
    .option("--ignore <rules>", "turn off these rules, separated by commas", addRules, [])
    .option("--strict", "exit with 1 on a warning too")
    .option("--json", "print JSON")
    .action((paths: string[], { json, strict, ignore }: Options) => {
      const result = lintPaths(paths, ignore);
      if (json) printJson(result);
      else process.stdout.write(asText(result));
      const fails = result.findings.some(
        ({ severity }) => severity === "error" || (strict && severity === "warning"),
      );
      process.exitCode = fails ? ExitCode.findings : ExitCode.ok;
    });
}

function lintPaths(paths: string[], ignored: string[]): Linter.LintResult {
  const linter: typeof Linter = createRequire(__filename)("./lint.js");
  try {
    return linter.lintPaths(paths, ignored);
  } catch (error) {
    throw error instanceof linter.Failure ? new Failure(error.code, error.message) : error;
  }
}

function addRules(listed: string, earlier: string[]): string[] {
  return [...earlier, ...listed.split(",").map((rule) => rule.trim())];
}

function asText({ findings, files, skipped }: Linter.LintResult): string {
  const verdict = findings.length > 0 ? counted(findings.length, "finding") : "No findings";
  const rest = skipped.length > 0 ? `, and ${skipped.length} not checked` : "";
  const lines = [
    ...findings.flatMap(({ file, line, column, severity, kind, message, fix }) => [
      `${file}:${line}:${column}: ${severity}: ${message} [${kind}]`,
      `  Fix: ${fix}`,
    ]),
    ...skipped.map(({ file, reason }) => `Not checked: ${file}: ${reason}`),
    `${verdict} in ${counted(files, "file")}${rest}.`,
  ];
  return `${lines.map(printable).join("\n")}\n`;
}
