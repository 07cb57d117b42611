// The Python that carries out a check's verdict with torchao.

/** A JSON string is also a Python string, whatever the name holds. */
const quoted = (text: string) => JSON.stringify(text);

/** One call of torchao, on some layers of one model. */
export interface Conversion {
  /** One of torchao's float8 recipes, or "moe". */
  recipe: string;
  layers: readonly string[];
  /** Some may be a transformers Conv1D, or no linear layer at all. */
  mayNeedSwap: boolean;
  /** The model's name, in a run that has several. */
  model?: string;
}

const LINEAR_IMPORTS = [
  "from torchao.float8 import Float8LinearConfig, convert_to_float8_training",
];
const EXPERT_IMPORTS = [
  "from torchao.prototype.moe_training.config import Float8TrainingOpConfig",
  "from torchao.quantization import quantize_",
];

/**
 * Names in a file may begin with a key such as `model.`, or lack the `transformer.` of a model with
 * a head, and the model may be wrapped. Only the running code can line the two up.
 */
const FIND_LAYERS = `def find_layers(model, names):
    """The paths of the named layers in the model, whatever wraps it or was saved around it."""
    wrappers = {"", "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

    def parts(name):
        return tuple(part for part in name.split(".") if part not in wrappers)

    paths = {parts(path): path for path, _ in model.named_modules(remove_duplicate=False)}
    wanted = [parts(name) for name in names]
    for skip in range(len(commonprefix([name[:-1] for name in wanted])) + 1):
        for root in paths:
            if all(root + name[skip:] in paths for name in wanted):
                return {paths[root + name[skip:]] for name in wanted}
    missing = sorted(name for name in names if parts(name) not in paths)
    raise ValueError(f"This model lacks {missing[0]!r}. Take other models' layers out of the set.")`;

const SWAP = `def make_linear(model, paths):
    """Swaps each transformers Conv1D for an nn.Linear, which loads and saves its weight transposed."""
    for path in paths:
        layer = model.get_submodule(path)
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape, device="meta")
            weight = layer.weight.detach().t().contiguous()
            linear.weight, linear.bias = nn.Parameter(weight, layer.weight.requires_grad), layer.bias
            model.set_submodule(path, linear)
        elif not isinstance(layer, nn.Linear):
            warn(f"{path} is a {type(layer).__name__}, which torchao does not convert.")`;

/** Python that converts these layers, and no others. */
export function conversionCode(conversions: readonly Conversion[]): string {
  const isExperts = ({ recipe }: Conversion) => recipe === "moe";
  const needsSwap = (it: Conversion) => it.mayNeedSwap && !isExperts(it);
  const swaps = conversions.some(needsSwap);
  const models = [...new Set(conversions.map(({ model }) => model))];
  const pieces = conversions.map((conversion) => {
    const { recipe, layers, model: name } = conversion;
    const number = name === undefined ? "" : `_${models.indexOf(name) + 1}`;
    const [model, constant] = [`model${number}`, recipe.toUpperCase() + number];
    const lines = layers
      .toSorted((a, b) => a.localeCompare(b, "en", { numeric: true }))
      .map((layer) => `    ${quoted(layer)},\n`);
    const owner = name === undefined ? "" : `# ${model} is ${quoted(name)}.\n`;
    const call = [
      `paths = find_layers(${model}, ${constant})`,
      ...(needsSwap(conversion) ? [`make_linear(${model}, paths)`] : []),
      isExperts(conversion)
        ? `quantize_(${model}, Float8TrainingOpConfig(), filter_fn=lambda module, fqn: fqn in paths)`
        : linearCall(model, recipe),
    ].join("\n");
    return { set: `${owner}${constant} = {\n${lines.join("")}}`, call };
  });
  const imports = [
    "from os.path import commonprefix",
    ...(swaps ? ["from warnings import warn", "", "from torch import nn"] : [""]),
    ...(conversions.every(isExperts) ? [] : LINEAR_IMPORTS),
    ...(conversions.some(isExperts) ? EXPERT_IMPORTS : []),
  ];
  const when = "# Run this after loading the weights, and before DDP, FSDP and the optimizer.";
  // The layers come first, since a page shows only the top of the code.
  return [
    [[when, ...imports].join("\n"), ...pieces.map(({ set }) => set)].join("\n\n"),
    FIND_LAYERS,
    ...(swaps ? [SWAP] : []),
    pieces.map(({ call }) => call).join("\n\n"),
  ].join("\n\n\n");
}

/** A filter that leaves one layer as it is. It converts nothing, since no other layer was checked. */
export function exclusionCode(layer: string, isExperts: boolean): string {
  const use = isExperts
    ? "the filter_fn that you give to quantize_"
    : "the module_filter_fn that you give to convert_to_float8_training";
  return `def may_convert(module, fqn):
    """Add this to ${use}."""
    return module is not model.get_submodule(${quoted(layer)})`;
}

/** The result is assigned, since a model that is itself a linear layer is replaced. */
function linearCall(model: string, recipe: string): string {
  return `${model} = convert_to_float8_training(
    ${model},
    config=Float8LinearConfig.from_recipe_name(${quoted(recipe)}),
    module_filter_fn=lambda module, fqn: fqn in paths,
)`;
}
