// The dtype of a tensor or of a layer's weights, where the file alone settles it.
import { FLOAT32, type FloatFormat } from "../../numeric/formats";
import { argument, type Call, isImplied, mayPrecede, type Site, type Trace } from "../python/trace";
import { callOf, nameOf, numberOf, optionsOf, type Value, type ValueOf } from "../python/value";
import { autocastAt, mayBeOnCpu, soleFormat } from "./autocast";
import { formatNamed, spelledFormat } from "./dtype-names";
import { membersOf } from "./modules";
import { unwrap } from "./wrappers";

const words = (list: string) => new Set(list.split(/\s+/));

const CASTS = ["to", "type", "type_as", "half", "bfloat16", "float", "double"];
/** These keep their input's dtype, under autocast too. */
const KEEPING = words(`view reshape transpose permute contiguous clone detach squeeze unsqueeze
  expand expand_as repeat flatten t cuda cpu abs neg mean var std amax amin clamp clamp_ clamp_min
  clip masked_fill masked_fill_ fill_ triu tril relu gelu silu tanh sigmoid dropout sqrt Parameter
  requires_grad_ zeros_like ones_like full_like empty_like randn_like rand_like new_zeros new_ones
  new_full new_empty`);
/** These keep it, except that autocast on some device runs them in fp32. */
const KEEPING_WITHOUT_AUTOCAST = words("sum norm pow square exp log rsqrt softmax log_softmax");
/** Autocast runs these in its own dtype. */
const PRODUCTS = words("matmul bmm mm baddbmm linear");
const PRODUCT_LAYER = /^torch\.nn\.(Linear|Conv\dd)$/;
const SCALAR_NAME = /^(scale|scaling|temperature)$/;
const DEVICE_NAME = /^(dev|gpu|cuda|cpu)$|device|rank|gpu_id/i;

export interface Weights {
  format: FloatFormat;
  /** The cast or the constructor that gave them this dtype. */
  cause: Call;
}

class Dtypes {
  private readonly tensors = new Map<Value, FloatFormat | undefined>();
  private readonly castsByMember = new Map<Value, Call[]>();

  constructor(private readonly trace: Trace) {
    for (const cast of trace.named(...CASTS)) {
      if (!cast.receiver || isMove(cast)) continue;
      for (const member of membersOf(cast.receiver)) {
        const casts = this.castsByMember.get(member);
        if (casts) casts.push(cast);
        else this.castsByMember.set(member, [cast]);
      }
    }
  }

  /** For a value that stands for a dtype: `torch.half`, or `x.dtype`. */
  named(dtype: Value | undefined, at: Site): FloatFormat | undefined {
    return agreed(optionsOf(dtype), (option) => {
      if (option.kind !== "attribute" || option.name !== "dtype") return spelledFormat(option);
      const { owner } = option;
      const isWeight = owner.kind === "attribute" && /^(weight|bias)$/.test(owner.name);
      return isWeight ? this.certainWeights(owner.owner, at) : this.ofTensor(owner);
    });
  }

  ofTensor(value: Value | undefined): FloatFormat | undefined {
    if (!value) return undefined;
    if (!this.tensors.has(value)) {
      // A model that is cast to the dtype of its own weights leads back here.
      this.tensors.set(value, undefined);
      this.tensors.set(value, this.infer(value));
    }
    return this.tensors.get(value);
  }

  /** As of `at`, if the last cast that may run before it did. */
  ofWeights(layer: Value, at: Site): Weights | undefined {
    const inner = unwrap(layer);
    const cast = this.castsByMember.get(inner)?.findLast(({ site }) => mayPrecede(site, at));
    const cause = cast ?? callOf(inner);
    const format = cause && (cast ? this.castBy(cast) : this.atConstruction(cause));
    return cause && format && { format, cause };
  }

  private certainWeights(layer: Value, at: Site): FloatFormat | undefined {
    const weights = this.ofWeights(layer, at);
    return weights && isImplied(weights.cause.site, at) ? weights.format : undefined;
  }

  private atConstruction(call: Call): FloatFormat | undefined {
    const given = argument(call, "dtype") ?? argument(call, "torch_dtype");
    if (given) return this.named(given, call.site);
    const adoptsTensor = /^torch\.nn\.(Parameter|Embedding\.from_pretrained)$/.test(call.path);
    if (adoptsTensor) return this.ofTensor(call.args[0]?.value);
    const setter = this.trace.named("set_default_dtype").findLast(({ site }) => {
      return mayPrecede(site, call.site);
    });
    const applies =
      setter && call.path.startsWith("torch.nn.") && isImplied(setter.site, call.site);
    return applies ? this.named(setter.args[0]?.value, setter.site) : undefined;
  }

  private castBy(cast: Call): FloatFormat | undefined {
    const given = argument(cast, "dtype") ?? cast.args.findLast(({ key }) => !key)?.value;
    if (!given) return formatNamed(cast.name);
    return this.named(given, cast.site) ?? this.ofTensor(given);
  }

  private infer(value: Value): FloatFormat | undefined {
    switch (value.kind) {
      case "choice":
        return agreed(value.options, (option) => this.ofTensor(option));
      case "element":
        return this.ofTensor(value.owner);
      case "attribute":
        return /^(T|mT|data)$/.test(value.name) ? this.ofTensor(value.owner) : undefined;
      case "operation":
        return this.ofOperation(value);
      case "result":
        return this.ofResult(value.call);
      default:
        return undefined;
    }
  }

  private ofOperation({ operator, operands, site }: ValueOf<"operation">) {
    const autocast = autocastAt(site);
    if (operator === "@" && autocast) return soleFormat(autocast);
    if (!/^([-+*/@]|\*\*)$/.test(operator)) return undefined;
    // Autocast takes a power, and the reciprocal behind `1 / x`, in fp32.
    const isReciprocal = operator === "/" && operands.slice(0, 1).every(isScalar);
    if (autocast && (operator === "**" || isReciprocal)) return undefined;
    const tensors = operands.filter((operand) => !isScalar(operand));
    return agreed(tensors, (tensor) => this.ofTensor(tensor));
  }

  private ofResult(call: Call): FloatFormat | undefined {
    const { name, path, receiver, site, args } = call;
    if (receiver && CASTS.includes(name)) {
      return isMove(call) ? this.ofTensor(receiver) : this.castBy(call);
    }
    const autocast = autocastAt(site);
    if (PRODUCT_LAYER.test(callOf(unwrap(call.callee))?.path ?? "")) {
      return autocast ? soleFormat(autocast) : this.certainWeights(call.callee, site);
    }
    // With arguments, these give a pair or compare two tensors.
    if (receiver && args.length === 0 && /^(max|min)$/.test(name)) return this.ofTensor(receiver);
    const isListed = [KEEPING, KEEPING_WITHOUT_AUTOCAST, PRODUCTS].some((set) => set.has(name));
    if (!path.startsWith("torch.") && !(receiver && isListed)) return undefined;
    const given = argument(call, "dtype");
    if (given) return this.named(given, site);
    if (PRODUCTS.has(name) && autocast) return soleFormat(autocast);
    if (name === "einsum" && autocast && !mayBeOnCpu(autocast)) return soleFormat(autocast);
    const keeps =
      KEEPING.has(name) || PRODUCTS.has(name) || (KEEPING_WITHOUT_AUTOCAST.has(name) && !autocast);
    // `view(torch.int16)` reads the same bits as another dtype.
    const reinterprets = name === "view" && args[0]?.value.kind === "import";
    return keeps && !reinterprets ? this.ofTensor(receiver ?? args[0]?.value) : undefined;
  }
}

const known = new WeakMap<Trace, Dtypes>();

export function dtypesOf(trace: Trace): Dtypes {
  const dtypes = known.get(trace) ?? new Dtypes(trace);
  known.set(trace, dtypes);
  return dtypes;
}

/** Code under a test of some dtype has thought about it, in a way that is not followed here. */
export function dependsOnDtype({ guards }: Site): boolean {
  return guards.some(({ key, assumed }) => !assumed && /dtype|autocast/.test(key));
}

export function isSixteenBit(format: FloatFormat | undefined): format is FloatFormat {
  return format !== undefined && format.bits < FLOAT32.bits;
}

/** A `to()` that names only a device. */
function isMove(call: Call): boolean {
  const positional = call.args.filter(({ key }) => !key).map(({ value }) => value);
  return call.name === "to" && !argument(call, "dtype") && positional.every(isDevice);
}

function isDevice(value: Value): boolean {
  return optionsOf(value).every(
    (option) =>
      option.kind === "literal" ||
      callOf(option)?.path === "torch.device" ||
      DEVICE_NAME.test(nameOf(option)),
  );
}

/** A Python number, which leaves a tensor's dtype as it is. */
function isScalar(value: Value): boolean {
  if (numberOf(value) !== undefined || callOf(value)?.path.startsWith("math.")) return true;
  if (value.kind !== "operation") return isSize(value) || SCALAR_NAME.test(nameOf(value));
  // `head_dim ** -0.5`
  const [base, power] = value.operands;
  const isRootOfSize =
    value.operator === "**" && Math.abs(numberOf(power) ?? 0) === 0.5 && nameOf(base) !== "";
  return isRootOfSize || value.operands.every(isScalar);
}

function isSize(value: Value): boolean {
  const isDimension = value.kind === "element" && nameOf(value.owner) === "shape";
  return isDimension || numberOf(value) !== undefined || callOf(value)?.name === "size";
}

function agreed<Item>(items: Item[], formatOf: (item: Item) => FloatFormat | undefined) {
  const [first, ...others] = items.map(formatOf);
  return others.every((format) => format === first) ? first : undefined;
}
