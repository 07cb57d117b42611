// Which layers a model holds, and which of them an optimizer trains.
import { argument } from "../python/trace";
import { callOf, constantOf, inputsOf, lineageOf, type Value } from "../python/value";
import { unwrap } from "./wrappers";

const CONTAINER = /^torch\.nn\.(Sequential|Module(List|Dict)|ParameterList)$|\.OrderedDict$/;
const WEIGHTED =
  /^torch\.nn\.(Parameter|Linear|Bilinear|Conv(Transpose)?\dd|Embedding(Bag)?(\.from_pretrained)?|(Layer|RMS|Group)Norm|BatchNorm\dd|LSTM|GRU|RNN|MultiheadAttention|Transformer\w*)$/;

/** The model and all that it holds, as far as this file builds it. */
export function membersOf(model: Value): Value[] {
  return lineageOf(unwrap(model), (member) => partsOf(member).map(unwrap));
}

function partsOf(value: Value): Value[] {
  if (value.kind === "instance") return [...value.fields.values()];
  if (value.kind === "collection" || value.kind === "choice") return inputsOf(value);
  const call = callOf(value);
  return call && CONTAINER.test(call.path) ? call.args.map((item) => item.value) : [];
}

/** Its layers that have weights. A model that was built elsewhere counts as one such layer. */
export function layersOf(model: Value): Value[] {
  const members = membersOf(model);
  const layers = members.filter((member) => WEIGHTED.test(callOf(member)?.path ?? ""));
  return layers.length > 0 || members.length > 1 ? layers : members;
}

/** The models whose `parameters()` make up `parameters`, and the tensors listed in it directly. */
export function ownersOf(parameters: Value | undefined): Value[] {
  const modelOf = (value: Value) => {
    const call = callOf(value);
    return /^(named_)?parameters$/.test(call?.name ?? "") ? call?.receiver : undefined;
  };
  const isListing = (value: Value) =>
    ["collection", "choice", "element", "operation"].includes(value.kind) ||
    /^(list|tuple|filter|itertools\.chain)$/.test(callOf(value)?.path ?? "");
  return lineageOf(parameters, (value) => (isListing(value) ? inputsOf(value) : [])).flatMap(
    (value) => modelOf(value) ?? (isTrainedTensor(value) ? value : []),
  );
}

function isTrainedTensor(value: Value): boolean {
  const call = callOf(value);
  if (!call) return false;
  return call.path === "torch.nn.Parameter" || constantOf(argument(call, "requires_grad")) === true;
}

/** The layers that an optimizer made in this file was given. */
export function layersTrainedBy(optimizer: Value): Value[] {
  const made = callOf(unwrap(optimizer));
  return ownersOf(made && argument(made, "params", 0)).flatMap(layersOf);
}

/** What a part was taken from: `model` for `model.head.weight` or an item of `model.modules()`. */
export function wholeOf(part: Value): Value {
  const inner = unwrap(part);
  if (inner.kind === "attribute" || inner.kind === "element") return wholeOf(inner.owner);
  const call = callOf(inner);
  const isListing = /^(named_)?(parameters|modules|children)$/.test(call?.name ?? "");
  return isListing && call?.receiver ? wholeOf(call.receiver) : inner;
}
