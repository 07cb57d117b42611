import { indentBefore, lineAround } from "../lines";
import { argument, type Call, type Trace } from "../python/trace";
import { callOf, constantOf, type Item, nameOf } from "../python/value";
import type { Edit, QuickFix, Rule } from "../rule";
import { type Autocast, autocastAt, enabledIn, isOffAt } from "../torch/autocast";
import { backwardsOf, stepsOf } from "../torch/training";

/** One line of the usual end of a step, with no forward pass hidden in it. */
const PLAIN_CALL =
  /^[\w.]+(\.scale\(\w+\))?\.(backward|step|update|zero_grad|unscale_|clip_grad_\w+)\(([\w.,= ]|parameters\(\))*\)$/;

export const autocastScope: Rule<"python"> = {
  id: "autocast-scope",
  subject: "python",
  severity: "warning",
  explanation: `Autocast is meant for the forward pass and the loss. Around \`backward()\`, it also casts the gradients of operations that were kept in fp32 on purpose. Around the optimizer's step, it casts any matrix product in the update. Around the whole loop it is worst: autocast keeps its 16-bit copy of each weight until the outermost block ends, so every step computes with the weights of the first.

Not reported: \`torch.autograd.grad\`, which a gradient penalty needs; a backward pass under \`torch.enable_grad()\`, as when a layer recomputes its forward; and code inside a nested \`autocast(enabled=False)\`, unless the outer block holds the whole loop.`,
  example: {
    wrong: `import torch
with torch.autocast("cuda", dtype=torch.bfloat16):
    loss = model(batch)
    loss.backward()`,
    right: `import torch
with torch.autocast("cuda", dtype=torch.bfloat16):
    loss = model(batch)
loss.backward()`,
  },

  *check(trace) {
    const steps = stepsOf(trace).map(({ call }) => call);
    const backwards = backwardsOf(trace).map(({ call }) => call);
    // The gravest comes first, and only the first report on a span is kept.
    for (const step of steps) {
      const autocast = aroundLoop(trace, step, backwards);
      if (!autocast) continue;
      yield {
        at: autocast.context.node,
        message:
          "This autocast block holds the whole training loop. It caches its 16-bit copies of the weights, so the forward pass never sees an update.",
        fix: "Enter autocast inside the loop, around the forward pass and the loss only.",
      };
    }
    const calls = [...steps, ...backwards.filter((call) => !recomputes(call))];
    for (const call of calls) {
      const autocast = autocastAt(call.site);
      if (!autocast || isOffAt(autocast, call.site, trace.text)) continue;
      const inside = calls.filter(({ site }) => site.contexts.includes(autocast.context));
      const what = steps.includes(call) ? "the optimizer's step" : "the backward pass";
      yield {
        at: autocast.context.node,
        message: `This autocast block also holds ${what}, where it lowers the precision of operations that should stay in fp32.`,
        fix: "End the block after the loss is computed.",
        quickFix: endBlockEarly(trace, autocast, inside),
      };
    }
  },
};

/** The cache lasts until the outermost block ends, even if an inner one turns autocast off. */
function aroundLoop(trace: Trace, step: Call, backwards: Call[]): Autocast | undefined {
  const { contexts, loops } = step.site;
  if (trace.named("clear_autocast_cache").length > 0) return undefined;
  for (const context of contexts) {
    const loop = loops[context.loopDepth];
    const autocast = loop && enabledIn(context, step.site);
    if (!autocast || isOffAt(autocast, step.site, trace.text)) continue;
    if (constantOf(argument(autocast.call, "cache_enabled")) === false) continue;
    // A loop with no backward pass in it runs over several optimizers.
    if (backwards.some(({ site }) => site.loops.includes(loop))) return autocast;
  }
  return undefined;
}

/** A custom backward that runs its forward again has to restore autocast for it. */
function recomputes({ site }: Call): boolean {
  return site.contexts.some(({ value }) => callOf(value)?.path === "torch.enable_grad");
}

function isClosure({ value }: Item): boolean {
  return value.kind === "function" || /closure/.test(nameOf(value));
}

/** Dedents the block from its first backward or step on, if only such plain calls follow. */
function endBlockEarly(
  { text }: Trace,
  { context }: Autocast,
  inside: Call[],
): QuickFix | undefined {
  const { statement } = context;
  // The closure in `optimizer.step(closure)` runs the forward pass, which needs autocast.
  const hasClosure = inside.some(({ args }) => args.some(isClosure));
  if (statement?.items.length !== 1 || hasClosure) return undefined;
  const offending = inside.map(({ site }) => site.statement);
  const firstAt = statement.body.findIndex((it) => offending.includes(it));
  const moved = statement.body.slice(firstAt);
  const outer = indentBefore(text, statement.from);
  const isPlain = moved.every(
    (it) =>
      it.kind === "assign" &&
      it.targets.length === 0 &&
      PLAIN_CALL.test(text.slice(it.from, it.to)),
  );
  const coversAll = offending.every((it) => it && moved.includes(it));
  const rest = text.slice(moved[0]?.from, statement.to).match(/^[ \t]*[^#\s]/gm);
  if (firstAt < 1 || !isPlain || !coversAll || rest?.length !== moved.length) return undefined;

  if (outer === undefined || moved.some(({ from }) => indentBefore(text, from) === undefined)) {
    return undefined;
  }
  // Every line after the last statement that stays, so that comments move with their code.
  const start = lineAround(text, (statement.body[firstAt - 1]?.to ?? 0) - 1).to;
  const indents = text.slice(start, moved.at(-1)?.to).matchAll(/(?<=[\r\n])[ \t]+(?=\S)/g);
  const edits = [...indents].map(({ 0: indent, index }): Edit => {
    return { from: start + index, to: start + index + indent.length, insert: outer };
  });
  return { title: "End the autocast block after the loss", edits };
}
