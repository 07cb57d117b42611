// The arguments of `attach` and `launch`, which people write by hand in launch.json.
import { resolve } from "node:path";
import * as v from "valibot";
import { Failure } from "../failure";
import { defaultRunDir, type Entry, type LaunchPlan } from "../node/run/launch";
import type { Target } from "./dialer";
import type { PathMapping } from "./source-files";

export const DEBUG_TYPE = "ulpscope";
/** Ends the session and leaves the trainer running. An extension cannot send such a `disconnect`. */
export const DETACH_REQUEST = "detach";
/** Of a function breakpoint that is on layers. */
export const LAYER_PREFIX = "layer:";
export const DEFAULT_PYTHON = process.platform === "win32" ? "python" : "python3";

const Text = v.optional(v.string("a string"));

const Root = v.string("a path");

const AttachSchema = v.object({
  runDir: Text,
  url: Text,
  token: Text,
  cwd: Text,
  record: v.optional(v.boolean("true or false"), false),
  run: v.optional(v.number("a number")),
  reconnectSeconds: v.optional(v.pipe(v.number("a number"), v.minValue(0, "0 or more"))),
  pathMappings: v.optional(
    v.array(v.object({ localRoot: Root, remoteRoot: Root }, "a path"), "a list"),
    () => [],
  ),
});

export interface AttachPlan {
  target: Target;
  /** Where an export's relative folder starts. */
  cwd?: string;
  /** Opens the record even if the run is live. */
  record: boolean;
  /** Which of the folder's runs to open as a record, from 1. */
  run?: number;
  reconnectSeconds?: number;
  pathMappings: PathMapping[];
}

const LaunchSchema = v.object({
  program: Text,
  module: Text,
  command: Text,
  args: v.optional(v.array(v.string("a string"), "a list of strings"), () => []),
  cwd: Text,
  env: v.optional(v.record(v.string(), v.nullable(v.string("a string")), "an object"), () => ({})),
  python: Text,
  runDir: Text,
  checkpointDtype: Text,
});

export function attachPlan(args: unknown): AttachPlan {
  const { runDir, url, token, ...options } = parse(AttachSchema, args);
  if (runDir && !url) return { target: { runDir: resolve(runDir) }, ...options };
  if (url && token && !runDir && !options.record) return { target: { url, token }, ...options };
  throw invalid(
    options.record
      ? 'To open a record, give "runDir" and no "url".'
      : 'To attach, give either "runDir", or "url" and "token".',
  );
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
    checkpointDtype: given.checkpointDtype,
  };
}

function entryOf(given: v.InferOutput<typeof LaunchSchema>, cwd: string): Entry {
  const { program, module, command } = given;
  if ([program, module, command].filter(Boolean).length === 1) {
    if (program) return { program: resolve(cwd, program) };
    if (module) return { module };
    if (command) return { command };
  }
  throw invalid('To launch, give one of "program", "module" and "command".');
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
