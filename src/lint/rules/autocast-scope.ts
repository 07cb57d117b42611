import { indentBefore, lineAround } from "../lines";
import { argument, type Call, type Trace } from "../python/trace";
import { constantOf } from "../python/value";
import type { Edit, QuickFix, Rule } from "../rule";
import { type Autocast, autocastAt } from "../torch/autocast";
import { backwardsOf, stepsOf } from "../torch/training";

/** One line of the usual end of a step, with no forward pass hidden in it. */
const PLAIN_CALL =
  /^[\w.]+(\.scale\(\w+\))?\.(backward|step|update|zero_grad|unscale_|clip_grad_\w+)\(([\w.,= ]|parameters\(\))*\)$/;

export const autocastScope: Rule<"python"> = {
  id: "autocast-scope",
  subject: "python",
  severity: "warning",
  explanation: `Autocast is meant for the forward pass and the loss. Around \`backward()\`, it also casts the gradients of operations that were kept in fp32 on purpose. Around the optimizer's step, it casts any matrix product in the update. Around the whole loop it is worst: autocast keeps its 16-bit copy of each weight until the outermost block ends, so every step computes with the weights of the first.

Not reported: code inside a nested \`autocast(enabled=False)\`, and \`torch.autograd.grad\`, which a gradient penalty needs.`,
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
    for (const call of [...steps, ...backwards]) {
      const autocast = autocastAt(call.site);
      if (!autocast) continue;
      const isInLoop = call.site.loops.length > autocast.context.loopDepth;
      const caches = constantOf(argument(autocast.call, "cache_enabled")) !== false;
      const isStep = steps.includes(call);
      const inside = [...backwards, ...steps].filter(({ site }) =>
        site.contexts.includes(autocast.context),
      );
      const what = isStep ? "the optimizer's step" : "the backward pass";
      yield isStep && isInLoop && caches
        ? {
            at: autocast.context.node,
            message:
              "This autocast block holds the whole training loop. It caches its 16-bit copies of the weights, so the forward pass never sees an update.",
            fix: "Enter autocast inside the loop, around the forward pass and the loss only.",
          }
        : {
            at: autocast.context.node,
            message: `This autocast block also holds ${what}, where it lowers the precision of operations that should stay in fp32.`,
            fix: "End the block after the loss is computed.",
            quickFix: endBlockEarly(trace, autocast, inside),
          };
    }
  },
};

/** Dedents the block from its first backward or step on, if only such plain calls follow. */
function endBlockEarly(
  { text }: Trace,
  { context }: Autocast,
  inside: Call[],
): QuickFix | undefined {
  const { statement } = context;
  if (statement?.items.length !== 1) return undefined;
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

  const edits: Edit[] = [];
  for (const { from } of moved) {
    if (outer === undefined || indentBefore(text, from) === undefined) return undefined;
    edits.push({ from: lineAround(text, from).from, to: from, insert: outer });
  }
  return { title: "End the autocast block after the loss", edits };
}
