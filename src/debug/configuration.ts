// The arguments of `attach` and `launch`, which people write by hand in launch.json.
import { resolve } from "node:path";
import * as v from "valibot";
import { Failure } from "../failure";
import type { Address } from "../node/run/address";
import { defaultRunDir, type Entry, type LaunchPlan } from "../node/run/launch";

export const DEBUG_TYPE = "ulpscope";
/** Ends the session and leaves the trainer running. An extension cannot send such a `disconnect`. */
export const DETACH_REQUEST = "detach";
export const DEFAULT_PYTHON = process.platform === "win32" ? "python" : "python3";

const Text = v.optional(v.string("a string"));

const AttachSchema = v.object({ runDir: Text, url: Text, token: Text });

const LaunchSchema = v.object({
  program: Text,
  module: Text,
  args: v.optional(v.array(v.string("a string"), "a list of strings"), () => []),
  cwd: Text,
  env: v.optional(v.record(v.string(), v.nullable(v.string("a string")), "an object"), () => ({})),
  python: Text,
  runDir: Text,
});

export function attachTarget(args: unknown): { runDir: string } | Address {
  const { runDir, url, token } = parse(AttachSchema, args);
  if (runDir && !url) return { runDir: resolve(runDir) };
  if (url && token && !runDir) return { url, token };
  throw invalid('To attach, give either "runDir", or "url" and "token".');
}

/** Relative paths start at `cwd`. */
export function launchPlan(args: unknown, probePath: string): LaunchPlan {
  const given = parse(LaunchSchema, args);
  const cwd = resolve(given.cwd ?? "");
  const entry = entryOf(given, cwd);
  return {
    entry,
    args: given.args,
    cwd,
    env: given.env,
    python: given.python || DEFAULT_PYTHON,
    runDir: given.runDir ? resolve(cwd, given.runDir) : defaultRunDir(cwd, entry),
    probePath,
  };
}

function entryOf({ program, module }: { program?: string; module?: string }, cwd: string): Entry {
  if (program && !module) return { program: resolve(cwd, program) };
  if (module && !program) return { module };
  throw invalid('To launch, give either "program" or "module".');
}

function parse<Schema extends v.GenericSchema>(schema: Schema, args: unknown) {
  const parsed = v.safeParse(schema, args ?? {});
  if (parsed.success) return parsed.output;
  // The schemas' messages say what is expected. Valibot's own would quote the value: a token, maybe.
  const [issue] = parsed.issues;
  throw invalid(`"${v.getDotPath(issue)}" must be ${issue.message}.`);
}

function invalid(cause: string): Failure {
  return new Failure("bad-configuration", `${cause} Check the debug configuration.`);
}
