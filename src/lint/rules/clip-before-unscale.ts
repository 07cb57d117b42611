import { indentBefore, lineEnding } from "../lines";
import { argument, type Call, isImplied, mayPrecede, type Trace } from "../python/trace";
import {
  callOf,
  constantOf,
  lineageOf,
  mayBeSame,
  nameOf,
  numberOf,
  type Value,
} from "../python/value";
import type { QuickFix, Report, Rule } from "../rule";
import { isTorchs, limitOf, mayCover, trainsClipped, trainsOther } from "../torch/clips";
import { backwardsOf, type Step, scalerOf, stepsOf } from "../torch/training";

/** A limit this large is only there to get the norm back. */
const MEASURING_LIMIT = 1e8;

export const clipBeforeUnscale: Rule<"python"> = {
  id: "clip-before-unscale",
  subject: "python",
  severity: "warning",
  explanation: `After \`scaler.scale(loss).backward()\` the gradients are too large by the loss scale, 65536 at first. Clipping them then shrinks them by that factor once they are unscaled, and the model barely learns. The same goes for torch's own clip under \`Accelerator(mixed_precision="fp16")\` and \`Fabric(precision="16-mixed")\`.

Not reported: a limit that is multiplied by \`get_scale()\` or is 1e8 or more and so only measures the norm, and code that hands the scaler to a function outside the file before the clip.`,
  example: {
    wrong: `import torch
scaler = torch.amp.GradScaler()
scaler.scale(loss).backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
scaler.step(optimizer)`,
    right: `import torch
scaler = torch.amp.GradScaler()
scaler.scale(loss).backward()
scaler.unscale_(optimizer)
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
scaler.step(optimizer)`,
  },

  *check(trace) {
    const clips = trace
      .named("clip_grad_norm_", "clip_grad_norm", "clip_grad_value_")
      .filter((clip) => isTorchs(clip) && hasFixedLimit(clip));
    if (clips.length === 0) return;
    const backwards = backwardsOf(trace).map((it) => ({ ...it, scaler: scalerOf(it.loss) }));
    const steps = stepsOf(trace);
    for (const clip of clips) {
      const backward = backwards.findLast(({ call }) => mayPrecede(call.site, clip.site));
      if (backward?.via) {
        const { via, call } = backward;
        if (scalesLoss(via) && !mayBeUnscaled(trace, call, clip, via)) {
          const isOnce = runsOncePerStep(clip, steps, clips);
          yield callOf(via)?.name === "Fabric"
            ? underFabric(clip)
            : underAccelerate(trace, clip, call, isOnce);
        }
        continue;
      }
      // With a plain backward on one branch, the scaled one may be an earlier one.
      const scaled = backwards.findLast(
        ({ call, scaler }) => scaler && mayPrecede(call.site, clip.site),
      );
      const scaler = scaled?.scaler;
      if (!scaled || !scaler) continue;
      const following = steps.filter(({ call }) => mayPrecede(clip.site, call.site));
      // With several optimizers, one that was given the clipped model rules out the others.
      const hasOwn = following.some(({ optimizer }) => trainsClipped(optimizer, clip));
      const covers = (optimizer?: Value) =>
        mayCover(optimizer, clip) && !(hasOwn && optimizer && trainsOther(optimizer, clip));
      if (mayBeUnscaled(trace, scaled.call, clip, scaler, covers)) continue;
      // A plain backward since then is another model's, and so may the clip be.
      if (backward && mayPrecede(scaled.call.site, backward.call.site)) continue;
      const later = following.filter((it) => mayBeSame(it.scaler, scaler) && covers(it.optimizer));
      if (later.length === 0) continue;
      yield {
        at: clip.node,
        message: `The gradients still carry the loss scale when they are clipped here, so the update is too small by that factor.`,
        fix: "Call scaler.unscale_(optimizer) before clipping.",
        quickFix: insertUnscale(trace, clip, later, clips),
      };
    }
  },
};

function hasFixedLimit(clip: Call): boolean {
  const limit = limitOf(clip);
  if ((numberOf(limit) ?? 0) >= MEASURING_LIMIT) return false;
  return !lineageOf(limit).some(
    (value) =>
      /scale|^(inf|maxsize)$/i.test(nameOf(value)) || /^inf/i.test(String(constantOf(value))),
  );
}

function mayBeUnscaled(
  trace: Trace,
  backward: Call,
  clip: Call,
  scaler: Value,
  covers: (optimizer?: Value) => boolean = () => true,
): boolean {
  return trace.between(backward.site, clip.site).some((call) => {
    const { name, receiver, args, followed } = call;
    if (followed) return false;
    // A method that a base class in another file defines can reach `self.scaler`.
    const fields = receiver?.kind === "instance" ? [...receiver.fields.values()] : [];
    const ownsScaler =
      fields.some((field) => mayBeSame(field, scaler)) ||
      (scaler.kind === "attribute" && scaler.owner === receiver);
    if (ownsScaler && !/^(log|parameters$)/.test(name)) return true;
    if (mayBeSame(receiver, scaler) && /^(unscale_|step)$/.test(name)) {
      return covers(argument(call, "optimizer", 0));
    }
    return (
      (/unscale|get_scale|^clip_grad.*_$/.test(name) && !call.path.startsWith("torch.")) ||
      args.some(({ value }) => mayBeSame(value, scaler))
    );
  });
}

function scalesLoss(framework: Value): boolean {
  const made = callOf(framework);
  if (made?.name === "Fabric") {
    return /^16(-mixed)?$/.test(String(constantOf(argument(made, "precision"))));
  }
  return made?.name === "Accelerator" && constantOf(argument(made, "mixed_precision")) === "fp16";
}

function underFabric(clip: Call): Report {
  return {
    at: clip.node,
    message: "Fabric scales the loss in fp16, and torch's own clip does not unscale first.",
    fix: "Call fabric.clip_gradients(model, optimizer, max_norm=...) instead.",
  };
}

/** Accelerate's clip unscales every optimizer, which raises if it happens twice for one step. */
function runsOncePerStep({ site }: Call, steps: Step[], clips: Call[]): boolean {
  const step = steps.find(({ call }) => mayPrecede(site, call.site))?.call.site;
  const accumulates = site.contexts.some(({ value }) => callOf(value)?.name === "accumulate");
  const isSynced = site.guards.some(({ key, holds }) => holds && key.endsWith(".sync_gradients"));
  return (
    clips.filter((clip) => clip.site.walk === site.walk).length === 1 &&
    (!accumulates || isSynced) &&
    (!step || (step.loops.at(-1) === site.loops.at(-1) && isImplied(step, site)))
  );
}

function underAccelerate(trace: Trace, clip: Call, backward: Call, isOnce: boolean): Report {
  const { callee } = backward.node;
  const owner = callee.kind === "attribute" ? trace.source(callee.owner) : "accelerator";
  const method = `${owner}.${clip.name.replace(/_?$/, "_")}`;
  const isCertain =
    isOnce &&
    !clip.receiver &&
    clip.site.scope === backward.site.scope &&
    clip.node.args.length === 2;
  const { from, to } = clip.node.callee;
  return {
    at: clip.node,
    message: "Accelerate scales the loss in fp16, and torch's own clip does not unscale first.",
    fix: `Call ${method} instead.`,
    quickFix: isCertain
      ? { title: `Use ${method}`, edits: [{ from, to, insert: method }] }
      : undefined,
  };
}

/** `unscale_` raises when it runs twice for one step, so the clip must run at most once for it. */
function insertUnscale(
  trace: Trace,
  clip: Call,
  steps: Step[],
  clips: Call[],
): QuickFix | undefined {
  const [first] = steps;
  const { statement, scope, loops } = clip.site;
  if (!first || !statement) return undefined;
  const { node, site } = first.call;
  const sameStep = steps.filter(({ call }) => call.site.scope === scope);
  const isOncePerStep =
    site.scope === scope &&
    site.loops.at(-1) === loops.at(-1) &&
    isImplied(site, clip.site) &&
    sameStep.every(({ optimizer }) => optimizer === first.optimizer);
  const isFirstClip = !clips.some(
    (it) => it.site.scope === scope && mayPrecede(it.site, clip.site),
  );
  const unscalesLater = trace.between(clip.site, site).some(({ name }) => name === "unscale_");
  const indent = indentBefore(trace.text, statement.from);
  const [optimizer] = node.args;
  if (!isOncePerStep || !isFirstClip || unscalesLater || statement.kind !== "assign")
    return undefined;
  if (indent === undefined || !optimizer || node.callee.kind !== "attribute") return undefined;
  const code = `${trace.source(node.callee.owner)}.unscale_(${trace.source(optimizer.value)})`;
  const insert = `${code}${lineEnding(trace.text)}${indent}`;
  return { title: `Insert ${code}`, edits: [{ from: statement.from, to: statement.from, insert }] };
}
