import { indentBefore, lineEnding } from "../lines";
import { argument, type Call, isImplied, type Trace } from "../python/trace";
import { callOf, inputsOf, lineageOf, mayBeSame, nameOf, type Value } from "../python/value";
import type { QuickFix, Rule } from "../rule";
import { isOptimizer, isScaler, type Step, stepsOf } from "../torch/training";
import { unwrap } from "../torch/wrappers";

export const checkpointOmitsScaler: Rule<"python"> = {
  id: "checkpoint-omits-scaler",
  subject: "python",
  severity: "warning",
  explanation: `A checkpoint with the optimizer's state is meant for resuming. Without the scaler's state, the resumed run starts again from the initial loss scale. It then skips steps until the scale has fallen, or loses small gradients until it has grown.

Not reported: a checkpoint of weights alone, a scaler whose state the file saves elsewhere, and a dictionary with parts that come from outside the file.`,
  example: {
    wrong: `import torch
scaler = torch.amp.GradScaler()
scaler.step(optimizer)
torch.save({"optimizer": optimizer.state_dict()}, "last.pt")`,
    right: `import torch
scaler = torch.amp.GradScaler()
scaler.step(optimizer)
torch.save({"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}, "last.pt")`,
  },

  *check(trace) {
    const scaled = stepsOf(trace).filter(({ scaler }) => scaler);
    if (scaled.length === 0) return;
    const saves = trace.named("save").filter(({ path }) => path === "torch.save");
    if (isScalerSavedApart(trace, saves)) return;
    for (const save of saves) {
      const contents = contentsOf(save);
      const states = contents.map(callOf).filter((call) => call?.name === "state_dict");
      const step = scaled.find((it) => states.some((call) => isOptimizerOf(it, call?.receiver)));
      if (!step?.scaler || contents.some(isScalerState)) continue;
      if (contents.some((it) => hasHiddenParts(trace, it, save))) continue;
      yield {
        at: save.node,
        message:
          "This checkpoint has the optimizer's state but not the scaler's, so a resumed run starts from the initial loss scale.",
        fix: "Save scaler.state_dict() too, and restore it with scaler.load_state_dict().",
        quickFix: addScaler(trace, save, step.scaler),
      };
    }
  },
};

/** Whether the scaler's state goes anywhere but into a whole checkpoint. */
function isScalerSavedApart(trace: Trace, saves: Call[]): boolean {
  const files = saves.map(contentsOf);
  const isWhole = (contents: Value[]) => contents.some(isOptimizerState);
  if (files.some((contents) => !isWhole(contents) && contents.some(isScalerState))) return true;
  const saved = new Set(files.flat().map(callOf));
  return trace.named("state_dict").some((call) => isScaler(call.receiver) && !saved.has(call));
}

function contentsOf(save: Call): Value[] {
  return contentsIn(argument(save, "obj", 0));
}

function contentsIn(saved: Value | undefined): Value[] {
  const isContainer = ({ kind }: Value) => kind === "collection" || kind === "choice";
  return lineageOf(saved, (value) => (isContainer(value) ? inputsOf(value) : []));
}

function isOptimizerOf({ optimizer }: Step, saved: Value | undefined): boolean {
  if (!saved) return false;
  // A function that nothing in the file calls has only its parameter's name to go by.
  const isUnbound = saved.kind === "unknown" || optimizer.kind === "unknown";
  return mayBeSame(unwrap(saved), unwrap(optimizer)) || (isUnbound && isOptimizer(saved));
}

function isOptimizerState(value: Value): boolean {
  return isOptimizer(callOf(value)?.receiver);
}

function isScalerState(value: Value): boolean {
  if (value.kind === "collection")
    return value.items.some(({ key }) => /scaler|amp\b/i.test(key ?? ""));
  return isScaler(callOf(value)?.receiver ?? value) || /_scale$/.test(nameOf(value));
}

/** Whether code outside the file may have put something in it. */
function hasHiddenParts(trace: Trace, value: Value, save: Call): boolean {
  if (value.kind !== "collection") return false;
  // A dictionary of settings inside the checkpoint is often given to a logger too.
  const isLent =
    contentsIn(value).some(isOptimizerState) &&
    trace
      .between(value.site, save.site)
      .some(
        ({ followed, path, args }) =>
          !followed &&
          !/^(torch\.|print$)/.test(path) &&
          args.some((it) => it.value === value && !it.spread),
      );
  return isLent || value.items.some((item) => item.spread && item.value.kind !== "collection");
}

function addScaler({ text }: Trace, save: Call, scaler: Value): QuickFix | undefined {
  const saved = argument(save, "obj", 0);
  const made = callOf(scaler);
  const name = save.site.scope.spell(scaler);
  if (!made || !name || saved?.kind !== "collection" || saved.node.kind !== "dictionary")
    return undefined;
  const last = saved.node.items.at(-1)?.value;
  // The scaler must exist, under that name, where the dictionary is written.
  const isInReach =
    saved.site.scope === save.site.scope &&
    made.site.order < saved.site.order &&
    isImplied(made.site, saved.site);
  if (!last || !isInReach) return undefined;

  const inside = text.slice(saved.node.from, saved.node.to - 1);
  const tail = /,?\s*$/.exec(inside)?.[0] ?? "";
  const end = saved.node.to - 1 - tail.length;
  // A comment after the last item would swallow the new one.
  if (text.slice(last.to, end).includes("#")) return undefined;
  const lastLine = /[^\s][^\r\n]*$/.exec(text.slice(saved.node.from, end));
  const indent = /[\r\n]/.test(tail) && indentBefore(text, end - (lastLine?.[0].length ?? 0));
  const gap = indent ? `${lineEnding(text)}${indent}` : " ";
  const insert = `,${gap}"scaler": ${name}.state_dict()`;
  return { title: `Save ${name}.state_dict() too`, edits: [{ from: end, to: end, insert }] };
}
