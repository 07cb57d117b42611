import { type Command, InvalidArgumentError } from "commander";
import { Failure } from "../failure";
import { formatShare } from "../protocol/format";
import type { Profile } from "../protocol/profile";
import {
  describeGain,
  describeProfile,
  formatError,
  leadingProfile,
  lineTitle,
  profileSections,
} from "../run/profile";
import { printable, printJson, printTable } from "./output";

const LISTED_LINES = 12;

interface Flags {
  json?: boolean;
  step?: number;
  rank?: number;
  run?: number;
}

export function addProfile(program: Command): void {
  program
    .command("profile")
    .description("show where a run's gradients lose precision, from its record")
    .argument("<run>", "a run's folder, or one record in it")
    .option("--step <n>", "only the profile of this step", parseCount)
    .option("--rank <n>", "only the profiles of this rank", parseCount)
    .option("--run <n>", "where several jobs used the folder, the nth", parseCount)
    .option("--json", "print JSON")
    .action(async (path: string, { json, step, rank, run: number }: Flags) => {
      const { RunFolder } = await import("../node/run/folder"); // on need, as it loads `ws`
      const run = (await RunFolder.read(path)).numbered(number);
      const processes = run.processes.filter((it) => rank === undefined || it.rank === rank);
      const profiles = processes
        .flatMap((it) => it.profiles.map((profile) => ({ ...profile, rank: it.rank })))
        .filter((profile) => step === undefined || profile.step === step)
        .sort((a, b) => a.step - b.step || a.rank - b.rank);
      const failures = processes.flatMap(({ profiling }) => profiling?.message ?? []);
      if (json) {
        printJson({ profiles: profiles.map(({ type, seq, ...rest }) => rest), failures });
        return;
      }
      const shown = leadingProfile(profiles);
      if (!shown) {
        const what =
          step === undefined ? "This run has no precision profile" : `Step ${step} has none`;
        const next = failures[0] ?? "Record one with `python -m ulpscope --profile-at STEP`.";
        throw new Failure("no-profile", `${what}. ${next}`);
      }
      printProfile(shown);
      if (profiles.length > 1) printSteps(profiles);
    });
}

function parseCount(text: string): number {
  if (/^\d+$/.test(text)) return Number(text);
  throw new InvalidArgumentError("It must be a whole number.");
}

function say(...lines: string[]): void {
  process.stdout.write(`${lines.map(printable).join("\n")}\n`);
}

function printProfile(profile: Profile): void {
  say(`Step ${profile.step}. ${describeProfile(profile)}`);
  if (profile.lines.length > 0) {
    say("");
    printTable(
      [
        { title: "share", cell: ({ share }) => formatShare(share), align: "right" },
        { title: "line", cell: lineTitle },
        { title: "mostly in", cell: ({ module, model }) => module || (model ?? "") },
        { title: "operations", cell: ({ ops }) => ops.join(", ") },
        { title: "error with it in fp32", cell: (line) => describeGain(profile, line) ?? "" },
      ],
      profile.lines.slice(0, LISTED_LINES),
    );
  }
  for (const { title, remarks } of profileSections(profile)) {
    const lines = remarks.map(({ text, source }) =>
      source ? `${lineTitle(source)}  ${text}` : text,
    );
    say("", `${title}:`, ...lines.map((line) => `  ${line}`));
  }
}

function printSteps(profiles: (Profile & { rank: number })[]): void {
  say("", "All profiles. Show one with --step:");
  printTable(
    [
      { title: "step", cell: ({ step }) => String(step), align: "right" },
      { title: "rank", cell: ({ rank }) => String(rank), align: "right" },
      { title: "error", cell: ({ error }) => formatError(error), align: "right" },
      { title: "floor", cell: ({ floor }) => formatError(floor), align: "right" },
      { title: "first line", cell: ({ lines: [first] }) => (first ? lineTitle(first) : "") },
    ],
    profiles,
  );
}
