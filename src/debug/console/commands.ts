// The Debug Console's commands, which give other editors what VS Code has buttons for.
import { STATISTICS, VARIABLES } from "../../expression/vocabulary";
import { Failure } from "../../failure";
import type { WideDtype } from "../../protocol/debug-wire";
import { type Controls, describeVerdict, type Place } from "../controls";

interface Command {
  usage: string;
  about: string;
  run(controls: Controls, words: string[], place: Place): Promise<string>;
}

const DTYPES = new Map<string, WideDtype>([
  ["fp32", "float32"],
  ["float32", "float32"],
  ["bf16", "bfloat16"],
  ["bfloat16", "bfloat16"],
]);
const WITH_BATCH = "--with-batch";

export const COMMANDS: ReadonlyMap<string, Command> = new Map<string, Command>(
  Object.entries({
    "what-if": {
      usage: "[LAYER… | all] [fp32 | bf16]",
      about: "replay the step with those layers wider; with none, find the fewest that cure it",
      async run(controls, words, { threadId }) {
        const { layers, dtype } = layersAndDtype(words);
        const asked = { threadId, dtype, layers: layers.length > 0 ? layers : undefined };
        return describeVerdict(await controls.whatIf(asked));
      },
    },
    promote: {
      usage: "LAYER… [fp32 | bf16]",
      about: "keep layers in higher precision from now on",
      run(controls, words) {
        const { layers, dtype } = layersAndDtype(words);
        if (layers.length === 0) throw misused("promote");
        return controls.act({ action: "promote", layers, dtype });
      },
    },
    demote: {
      usage: "[LAYER…]",
      about: "undo a promotion, or all of them",
      run: (controls, words) =>
        controls.act({ action: "demote", layers: words.length > 0 ? words : ["*"] }),
    },
    skip: {
      usage: "",
      about: "skip this step's update",
      run: (controls) => controls.act({ action: "skip" }),
    },
    scale: {
      usage: "NUMBER",
      about: "set the loss scale, from the next step",
      run(controls, words) {
        const lossScale = Number(words.join(" "));
        if (!(lossScale > 0 && Number.isFinite(lossScale))) throw misused("scale");
        return controls.act({ action: "scale", lossScale });
      },
    },
    save: {
      usage: "[PATH]",
      about: "save a checkpoint, on the trainer's machine",
      run: (controls, words) =>
        controls.act({ action: "save", path: words.join(" ") || undefined }),
    },
    export: {
      usage: `[${WITH_BATCH}] [FOLDER]`,
      about: "write this layer's call as tensors and a script, on this machine",
      async run(controls, words, place) {
        const folder = words.filter((word) => word !== WITH_BATCH).join(" ") || undefined;
        const withBatch = words.includes(WITH_BATCH);
        const { script } = await controls.exportReproduction({ ...place, folder, withBatch });
        return `Wrote ${script}, ${withBatch ? "with" : "without"} batch data.`;
      },
    },
    step: {
      usage: "",
      about: "run to the same place in the next training step",
      run: (controls, _words, place) => controls.nextStep(place).then(() => ""),
    },
    help: { usage: "", about: "list these", run: async () => help() },
  } satisfies Record<string, Command>),
);

export function isCommand(text: string): boolean {
  return text.trimStart().startsWith(":");
}

export async function runCommand(text: string, controls: Controls, place: Place): Promise<string> {
  const [name = "", ...words] = text.trim().slice(1).split(/\s+/);
  const command = COMMANDS.get(name);
  if (!command) throw new Failure("unknown-command", `There is no command :${name}. Try :help.`);
  if (words.length > 0 && !command.usage) throw misused(name);
  return command.run(controls, words, place);
}

function layersAndDtype(words: string[]) {
  const layers = words.filter((word) => !DTYPES.has(word)).map((it) => (it === "all" ? "*" : it));
  return { layers, dtype: words.map((word) => DTYPES.get(word)).find(Boolean) ?? "float32" };
}

function misused(name: string): Failure {
  return new Failure("bad-command", `Write ${`:${name} ${COMMANDS.get(name)?.usage}`.trim()}`);
}

function help(): string {
  return [
    "Tensors: input, output, grad, weight, weight.grad, blocks.0.mlp.output[0, :4], and locals",
    `Statistics: ${[...STATISTICS.keys()].join(", ")}, as in underflow(grad, e4m3)`,
    "Quantizers: check(weight), check(weight, rowwise)",
    `Variables: ${[...VARIABLES.keys()].join(", ")}`,
    ...[...COMMANDS].map(([name, { usage, about }]) => `${`:${name} ${usage}`.trim()}: ${about}`),
  ].join("\n");
}
