import { type Command, InvalidArgumentError } from "commander";
import { Failure } from "../failure";
import { compareRuns } from "../run/compare/compare";
import { describeComparison, describeOnset, describeSpan } from "../run/compare/describe";
import { aroundRestart } from "../run/compare/side";
import { printable, printJson, printTable } from "./output";

const LISTED_DIFFERENCES = 40;

interface Flags {
  json?: boolean;
  runA?: number;
  runB?: number;
}

export function addCompare(program: Command): void {
  program
    .command("compare")
    .description("find where two runs part, from their records")
    .argument("<run-a>", "a run's folder, or one record in it")
    .argument("[run-b]", "another; without it, the run before and after its last restart")
    .option("--run-a <n>", "where several jobs used A's folder, the nth", parseCount)
    .option("--run-b <n>", "the same for B", parseCount)
    .option("--json", "print JSON")
    .action(compare);
}

async function compare(pathA: string, pathB: string | undefined, { json, runA, runB }: Flags) {
  const { readSide } = await import("../node/run/sides"); // on need, as it loads `ws`
  const read = (path: string, number?: number) =>
    readSide(number === undefined ? path : `${path} (run ${number})`, path, number);
  const first = await read(pathA, runA);
  const second = pathB ?? (runB === undefined ? undefined : pathA);
  const [a, b] = second === undefined ? aroundRestart(first) : [first, await read(second, runB)];
  const { comparison } = compareRuns(a, b);
  const { headline, findings, caveats } = describeComparison(comparison);
  // No first difference would read as agreement.
  if (comparison.verdict === "not-compared") {
    throw new Failure("no-common-steps", [headline, ...findings, ...caveats].join(" "));
  }
  if (json)
    return printJson({ ...comparison, message: [headline, ...findings].join(" "), caveats });

  say(
    ...[comparison.a, comparison.b].map(
      (it, at) => `${"AB"[at]}: ${it.title}, ${describeSpan(it)}`,
    ),
  );
  say("", headline, ...findings);
  const { differences } = comparison;
  if (differences.length > 0) {
    say("");
    printTable(
      [
        { title: "What differs", cell: ({ kind, name }) => `${kind}: ${name}` },
        { title: "A", cell: (it) => it.a },
        { title: "B", cell: (it) => it.b },
        { title: "From", cell: describeOnset },
      ],
      differences.slice(0, LISTED_DIFFERENCES),
    );
    const unlisted = differences.length - LISTED_DIFFERENCES;
    if (unlisted > 0) say(`--json has ${unlisted} more.`);
  } else say("", "Nothing differs in the versions, dtypes, flags and source that both recorded.");
  if (caveats.length > 0) say("", ...caveats);
}

function say(...lines: string[]): void {
  process.stdout.write(`${lines.map(printable).join("\n")}\n`);
}

function parseCount(text: string): number {
  if (/^\d+$/.test(text)) return Number(text);
  throw new InvalidArgumentError("It must be a whole number.");
}
