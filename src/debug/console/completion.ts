import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { FORMAT_NAMES, SCALINGS, STATISTICS, VARIABLES } from "../../expression/vocabulary";
import { defaultRecipes } from "../../quantize/catalog";
import { describeTensor } from "../../run/describe";
import type { Layer } from "../../run/layers";
import type { Stop, StopFrame } from "../stop/stop";
import { tensorsIn } from "../stop/variables";
import { COMMANDS } from "./commands";
import { follow, layersAround } from "./recorded-values";

type Item = Dap.CompletionItem;

/** What may follow `typed`. Each item has the `length` of the word that it completes. */
export function complete(typed: string, place?: { stop: Stop; frame: StopFrame }): Item[] {
  const [word, items] = candidates(typed, place);
  const fitting = items.filter(({ label }) => label.startsWith(word));
  const unique = fitting.filter((it, at) => fitting.findIndex((o) => o.label === it.label) === at);
  return unique.map((item) => ({ ...item, length: word.length }));
}

function candidates(typed: string, place?: { stop: Stop; frame: StopFrame }): [string, Item[]] {
  const command = /^\s*:([\w-]*)$/.exec(typed);
  if (command) {
    const items = [...COMMANDS].map(([label, { about }]) => item(label, "keyword", about));
    return [command[1] ?? "", items];
  }
  const [, callee, commas = "", argument = ""] =
    /\b(underflow|saturation|check)\((?:[^(),[]|\[[^\]]*\])*((?:,[^(),]*?)+?)([\w:]*)$/.exec(
      typed,
    ) ?? [];
  if (callee) {
    const isFirst = commas.split(",").length === 2;
    const words = callee === "check" ? defaultRecipes() : isFirst ? FORMAT_NAMES : SCALINGS;
    return [argument, words.map((label) => item(label, "enum"))];
  }

  const dotted = /[\p{L}\p{N}_.[\]]*$/u.exec(typed)?.[0] ?? "";
  const path = dotted.replace(/\[(\d+)\]/g, ".$1").split(".");
  const word = path.pop() ?? "";
  if (path.length > 0) {
    const found = place && follow(path, place.stop, place.frame);
    return [word, found ? members(found.layer, found.rest) : []];
  }
  const [own, ...outer] = place ? layersAround(place.stop, place.frame) : [];
  const names = [...(own ? members(own, []) : []), ...outer.flatMap(children)];
  if (/^\s*:/.test(typed)) return [word, place?.stop.layers.roots.flatMap(children) ?? []];
  return [word, [...names, ...(own ? [item("grad", "field", "output.grad")] : []), ...WORDS]];
}

const WORDS = [
  ...[...VARIABLES].map(([label, { about }]) => item(label, "variable", about)),
  ...[...STATISTICS].map(([label, about]) => item(label, "function", about)),
  item("check", "function", "(tensor, recipe…): what quantizers would do to it"),
];

function members(layer: Layer, rest: string[]): Item[] {
  const prefix = rest.map((part) => `${part}.`).join("");
  const tensors = tensorsIn(layer)
    .filter(({ name }) => name.startsWith(prefix) && !name.includes(".", prefix.length))
    .map((tensor) => item(tensor.name.slice(prefix.length), "field", describeTensor(tensor)));
  return rest.length > 0 ? tensors : [...tensors, ...children(layer)];
}

function children(layer: Layer): Item[] {
  return layer.children.map((child) => item(child.name, "module", child.class));
}

function item(label: string, type: Dap.CompletionItemType, detail?: string): Item {
  return { label, type, detail };
}
