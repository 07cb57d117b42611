import { argument } from "../python/trace";
import { callOf, constantOf, optionsOf, type Value } from "../python/value";

/** Methods of a module that return the module itself. */
const CHAINED =
  /^(to|cuda|cpu|xpu|half|float|double|bfloat16|type|train|eval|requires_grad_|to_empty)$/;
const WRAPPERS =
  /^torch\.(compile|nn\.(parallel\.(distributed\.)?)?(Distributed)?DataParallel)$|\.convert_to_float8_training$/;

/** A choice reaches the same value along many paths, so each is worked out once. */
const unwrapped = new WeakMap<Value, Value>();

/** The model or optimizer behind `.to()`, DDP, `torch.compile` and `accelerator.prepare`. */
export function unwrap(value: Value): Value {
  const known = value.kind === "choice" && unwrapped.get(value);
  if (known) return known;
  const next = peel(value);
  const inner = next ? unwrap(next) : value;
  if (value.kind === "choice") unwrapped.set(value, inner);
  return inner;
}

function peel(value: Value): Value | undefined {
  switch (value.kind) {
    case "choice": {
      const present = optionsOf(value).filter((option) => constantOf(option) !== null);
      const [only, ...others] = new Set(present.map(unwrap));
      return others.length === 0 ? only : undefined;
    }
    case "result": {
      const { name, path, receiver, args } = value.call;
      if (receiver && CHAINED.test(name)) return receiver;
      const wraps =
        (path && WRAPPERS.test(path)) || (name === "prepare" && receiver && args.length === 1);
      return wraps ? args[0]?.value : undefined;
    }
    case "attribute": {
      if (value.name !== "module" && value.name !== "_orig_mod") return undefined;
      const isWrapped = optionsOf(value.owner).some((it) => WRAPPERS.test(callOf(it)?.path ?? ""));
      return isWrapped ? value.owner : undefined;
    }
    case "element": {
      const maker = callOf(value.owner);
      if (maker?.name === "prepare" && typeof value.index === "number") {
        return maker.args[value.index]?.value;
      }
      // `for block in self.blocks`, where one comprehension built them all.
      const list = maker?.path === "torch.nn.ModuleList" && argument(maker, "modules", 0);
      const isUniform = list && list.kind === "collection" && list.items.length === 1;
      return isUniform && value.index === undefined ? list.items[0]?.value : undefined;
    }
    default:
      return undefined;
  }
}
