import { BFLOAT16, FLOAT16, FLOAT32, type FloatFormat } from "../../numeric/formats";
import { guardsOf } from "../python/conditions";
import {
  argument,
  type Call,
  type Context,
  hasSpread,
  mayHoldAt,
  type Site,
} from "../python/trace";
import { callOf, constantOf, optionsOf, type Value } from "../python/value";
import { spelledFormat } from "./dtype-names";

const GENERAL = /^torch\.(amp\.(autocast_mode\.)?)?autocast$/;
/** `torch.cuda.amp.autocast` and its like, whose first parameter is `enabled`. */
const PER_DEVICE = /^torch\.(\w+)\.amp\.(?:autocast_mode\.)?autocast$/;

export interface Autocast {
  context: Context;
  call: Call;
  /** What it may compute in. `undefined` stands for a dtype that cannot be told. */
  formats: (FloatFormat | undefined)[];
}

/** The innermost autocast around `site`, unless that one is turned off. */
export function autocastAt(site: Site): Autocast | undefined {
  const context = site.contexts.findLast((it) => autocastsIn(it).length > 0);
  return context && enabledIn(context, site);
}

/** The autocast that `context` enters, if it may be on in a run that reaches `site`. */
export function enabledIn(context: Context, site: Site): Autocast | undefined {
  const enabled = autocastsIn(context).filter(
    (call) => constantOf(settingsOf(call).enabled) !== false && mayHoldAt(call.site.guards, site),
  );
  const [call] = enabled;
  const formats = enabled.flatMap(formatsOf);
  return call && formats.some((it) => it !== FLOAT32) ? { context, call, formats } : undefined;
}

/** Whether `site` is under `if not amp`, and the block has `enabled=amp`. */
export function isOffAt({ call }: Autocast, site: Site, text: string): boolean {
  const flag = call.node.args.find(({ key }) => key === "enabled")?.value;
  return flag !== undefined && !mayHoldAt(guardsOf(flag, true, text), site);
}

const entered = new WeakMap<Context, Call[]>();

function autocastsIn(context: Context): Call[] {
  let calls = entered.get(context);
  calls ??= optionsOf(context.value)
    .flatMap((option) => callOf(option) ?? [])
    .filter(isAutocast);
  entered.set(context, calls);
  return calls;
}

/** The dtype that autocast computes in, if there is only one that it can be. */
export function soleFormat({ formats }: Autocast): FloatFormat | undefined {
  return formats.every((format) => format === formats[0]) ? formats[0] : undefined;
}

export function isWithoutGradients({ contexts }: Site): boolean {
  return contexts.some(({ value }) => {
    const path = value.kind === "import" ? value.path : callOf(value)?.path;
    return path === "torch.no_grad" || path === "torch.inference_mode";
  });
}

export function mayBeOnCpu({ call }: Autocast): boolean {
  return settingsOf(call).devices.includes("cpu");
}

function isAutocast({ path, name, receiver }: Call): boolean {
  if (GENERAL.test(path) || PER_DEVICE.test(path)) return true;
  return name === "autocast" && callOf(receiver)?.name === "Accelerator";
}

function settingsOf(call: Call): { dtype?: Value; enabled?: Value; devices: unknown[] } {
  const device = PER_DEVICE.exec(call.path)?.[1];
  return {
    dtype: argument(call, "dtype", 1),
    enabled: argument(call, "enabled", device ? 0 : 2),
    devices: device ? [device] : optionsOf(argument(call, "device_type", 0)).map(constantOf),
  };
}

function formatsOf(call: Call): (FloatFormat | undefined)[] {
  const { dtype, devices } = settingsOf(call);
  if (dtype && constantOf(dtype) !== null) return optionsOf(dtype).map(spelledFormat);
  if (hasSpread(call) || devices.length === 0) return [undefined];
  return devices.flatMap((device) => {
    if (device === "cpu") return [BFLOAT16];
    if (device === "cuda" || device === "mps" || device === "xpu") return [FLOAT16];
    // A device that is chosen at run time is usually CUDA.
    return device === undefined ? [FLOAT16, undefined] : [undefined];
  });
}
