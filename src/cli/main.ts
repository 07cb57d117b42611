#!/usr/bin/env node
import { Command, CommanderError } from "commander";
import { version } from "../../package.json";
import { asFailure, Failure } from "../failure";
import { addAudit } from "./audit";
import { addCheck } from "./check";
import { addCompare } from "./compare";
import { addDap } from "./dap";
import { addDiff } from "./diff";
import { addInspect } from "./inspect";
import { addLint } from "./lint";
import { addLsp } from "./lsp";
import { ExitCode, printJson } from "./output";
import { addProfile } from "./profile";
import { addReport } from "./report";

const wantsJson = process.argv.includes("--json");

const program = new Command("ulpscope")
  .description("Debug mixed-precision PyTorch training.")
  .version(version)
  .exitOverride()
  .configureOutput({ outputError: () => {} });

const commands = [
  addReport,
  addProfile,
  addCompare,
  addInspect,
  addCheck,
  addDiff,
  addAudit,
  addLint,
  addDap,
  addLsp,
];
for (const add of commands) add(program);

// `ulpscope inspect big | head` closes the pipe early, which is no error.
process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  if (error.code !== "EPIPE") throw error;
  process.exit();
});

program.parseAsync().catch((error: unknown) => {
  if (error instanceof CommanderError && error.exitCode === 0) return;
  const { code, message } = error instanceof CommanderError ? usage(error) : asFailure(error);
  if (wantsJson) printJson({ error: { code, message } });
  else process.stderr.write(`ulpscope: ${message}\n`);
  process.exitCode = ExitCode.failed;
});

function usage(error: CommanderError): Failure {
  const cause = error.code === "commander.help" ? "no command given" : error.message;
  return new Failure("usage", `${cause.replace(/^error: |\.$/g, "")}. See \`ulpscope --help\`.`);
}
