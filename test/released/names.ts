// Every name that a program or a settings file may rely on, each as a line of text.
import { execFileSync } from "node:child_process";
import manifest from "../../package.json";
import { FILTERS } from "../../src/debug/breakpoints/filters";
import { STATISTICS, VARIABLES } from "../../src/expression/vocabulary";
import { RULES } from "../../src/lint/catalog";
import { EventSchema } from "../../src/protocol/events";
import { METHODS } from "../../src/protocol/wire";
import { RECIPE_NAMES } from "../../src/quantize/catalog";
import { cli, venvPython } from "../paths";

const WATCH = "import inspect, ulpscope; print(*inspect.signature(ulpscope.watch).parameters)";

const printed = (program: string, ...args: string[]) => execFileSync(program, args).toString();
const flagsIn = (help: string) => help.match(/(?<=^ {2}(?:-\w, )?)--[\w-]+/gm) ?? [];
const fieldsOf = (schema: object) => Object.keys("entries" in schema ? Object(schema.entries) : {});
const under = (prefix: string, names: Iterable<string>) =>
  [...names].map((it) => `${prefix} ${it}`);

export function publicNames(): string[] {
  const { commands, configuration, debuggers } = manifest.contributes;
  const help = (...words: string[]) => printed(process.execPath, cli, ...words, "--help");
  const subcommands = help().match(/(?<=^ {2})(?!help)\w+/gm) ?? [];
  return [
    ...under("watch", printed(venvPython, "-c", WATCH).trim().split(" ")),
    ...under("python -m ulpscope", flagsIn(printed(venvPython, "-m", "ulpscope", "--help"))),
    ...subcommands.flatMap((name) => under(`ulpscope ${name}`, flagsIn(help(name)))),
    ...commands.map(({ command }) => `command ${command}`),
    ...under("setting", Object.keys(configuration.properties)),
    ...Object.entries(debuggers[0]?.configurationAttributes ?? {}).flatMap(([request, schema]) =>
      under(request, Object.keys(schema.properties)),
    ),
    ...FILTERS.map(({ filter }) => `checkbox ${filter}`),
    ...under("condition", [...VARIABLES.keys(), ...STATISTICS.keys()]),
    ...under("recipe", RECIPE_NAMES),
    ...RULES.map(({ id }) => `rule ${id}`),
    ...EventSchema.options.flatMap((it) => under(`event ${it.entries.type.literal}`, fieldsOf(it))),
    ...Object.entries(METHODS).flatMap(([name, { params, result }]) => [
      `method ${name}`,
      ...under(`method ${name} takes`, fieldsOf(params)),
      ...under(`method ${name} gives`, fieldsOf(result)),
    ]),
  ];
}
