// The calls that make up a training step: backward, the optimizer's step, and the loss scaler's.
import { argument, type Call, type Trace } from "../python/trace";
import { callOf, constantOf, lineageOf, nameOf, optionsOf, type Value } from "../python/value";
import { unwrap } from "./wrappers";

const OPTIMIZER_CLASS = /^(torch|torchao|bitsandbytes)\.optim\.(?!lr_scheduler|swa_utils)/;
const OPTIMIZER_NAME = /(^|_)(opt|optim|optimi[sz]er)(_?[a-z\d])?$/i;
const SCALER_CLASS = /^torch\..*GradScaler$/;

export function isOptimizer(value: Value | undefined): boolean {
  return optionsOf(value).some((option) => {
    const inner = unwrap(option);
    const type = inner.kind === "unknown" ? inner.type : callOf(inner)?.path;
    return OPTIMIZER_CLASS.test(type ?? "") || OPTIMIZER_NAME.test(nameOf(inner));
  });
}

/** Whether `value` may be a GradScaler that is not turned off. */
export function isScaler(value: Value | undefined): boolean {
  return optionsOf(value).some((option) => {
    const made = callOf(option);
    if (made) return /GradScaler$/.test(made.name) && constantOf(enabledOf(made)) !== false;
    return (
      /scaler$/i.test(nameOf(option)) ||
      (option.kind === "unknown" && SCALER_CLASS.test(option.type ?? ""))
    );
  });
}

/** Whether `value` is torch's own GradScaler, and on in every run. */
export function isSurelyScaler(value: Value | undefined): boolean {
  const made = callOf(value);
  if (!made || !/^torch\..*\.GradScaler$/.test(made.path)) return false;
  const enabled = enabledOf(made);
  return !enabled || constantOf(enabled) === true;
}

function enabledOf(scaler: Call): Value | undefined {
  return argument(scaler, "enabled", /\.(cuda|cpu)\./.test(scaler.path) ? 4 : 5);
}

export interface Backward {
  call: Call;
  loss: Value;
  /** The Accelerator, Fabric or engine whose own `backward(loss)` this is. */
  via?: Value;
}

export function backwardsOf(trace: Trace): Backward[] {
  return trace.named("backward").flatMap((call): Backward[] => {
    const { path, receiver } = call;
    const first = argument(call, "tensors", 0);
    if (path === "torch.autograd.backward") return first ? [{ call, loss: first }] : [];
    if (!receiver || callOf(receiver)?.path === "super") return [];
    // `output.backward(gradient)` looks the same, but for what it is called on.
    const isFramework = /^(Accelerator|Fabric)$/.test(callOf(receiver)?.name ?? "");
    const isComputed = !isFramework && ["result", "operation"].includes(receiver.kind);
    if (!first || isComputed) return [{ call, loss: receiver }];
    // A flow's or a transform's `backward(z)` is called for its result.
    const { statement } = call.site;
    const isForEffect =
      statement?.kind === "assign" &&
      statement.targets.length === 0 &&
      statement.value === call.node;
    return isForEffect ? [{ call, loss: first, via: receiver }] : [];
  });
}

/** The scaler whose `scale()` went into `loss`. */
export function scalerOf(loss: Value): Value | undefined {
  return lineageOf(loss)
    .map(callOf)
    .find((call) => call?.name === "scale" && isScaler(call.receiver))?.receiver;
}

export interface Step {
  call: Call;
  optimizer: Value;
  scaler?: Value;
}

/** Every `optimizer.step()`, and every `scaler.step(optimizer)` of a scaler that may be on. */
export function stepsOf(trace: Trace): Step[] {
  const zeroed = new Set(trace.named("zero_grad").map(({ receiver }) => receiver));
  return trace.named("step").flatMap((call): Step[] => {
    const { receiver } = call;
    const optimizer = argument(call, "optimizer", 0);
    if (optimizer && isScaler(receiver)) return [{ call, optimizer, scaler: receiver }];
    // With its scaler turned off, it is a plain step.
    if (optimizer && /GradScaler$/.test(callOf(receiver)?.name ?? "")) return [{ call, optimizer }];
    return receiver && (isOptimizer(receiver) || (zeroed.has(receiver) && call.args.length === 0))
      ? [{ call, optimizer: receiver }]
      : [];
  });
}
