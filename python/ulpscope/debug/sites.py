"""Binds breakpoints on layers and lines to the models' layers, and says why one cannot be hit."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch.nn import Module

from ..core.frames import Stack
from ..core.log import Json
from ..core.torch_internals import is_compiled_in_place
from ..link.breakpoints import Breakpoint
from ..link.refusal import Refusal
from ..observe.models import Models, layers_of, unwrap
from .expressions import statistics_in
from .forward_lines import Statement, statement_at
from .names import Target, all_layers, find, matches, only_holds_layers, title
from .statistics import path_of

_COMPILED = (
    "{} is inside a compiled region, where layers are not seen one by one. Break on the compiled "
    "module itself, or run with TORCH_COMPILE_DISABLE=1."
)


@dataclass(eq=False)
class Site:
    """One breakpoint on one layer."""

    breakpoint: Breakpoint
    layer: Module
    statement: Statement | None
    terms: list[tuple[Json, Target]]  # the condition's statistics, and what each is of
    stack: Stack | None = None  # of its first call


def bind(breakpoint: Breakpoint, models: Models) -> list[Site]:
    """Returns the sites at which a breakpoint can be hit. Raises a `Refusal` if there are none."""
    hidden = inside_compiled(models)
    sites, refusals = [], []
    for layer, statement in _candidates(breakpoint.spec, models):
        try:
            if id(layer) in hidden or (statement and _runs_compiled(layer, models.compiled)):
                raise Refusal("compiled", _COMPILED.format(title(layer, models)))
            _check_visible(layer, statement, models)
            terms = [_term(node, layer, models) for node in statistics_in(breakpoint.condition)]
            sites.append(Site(breakpoint, layer, statement, terms))
        except Refusal as refusal:
            refusals.append(refusal)
    if not sites:
        raise refusals[0] if refusals else _no_match(breakpoint.spec)
    return sites


def inside_compiled(models: Models) -> set[int]:
    """The ids of the layers below a compiled one."""
    tops = [layer for layer in all_layers(models) if _runs_compiled(layer, models.compiled)]
    for layer in all_layers(models):
        tops += [unwrap(c) for c in layer.children() if type(c).__name__ == "OptimizedModule"]
    return {id(layer) for top in tops for path, layer in layers_of(top) if path}


def _runs_compiled(layer: Module, compiled: Container[Module]) -> bool:
    decorated = hasattr(layer.forward, "_torchdynamo_orig_callable")
    return decorated or layer in compiled or is_compiled_in_place(layer)


def is_compiled(layer: Module, models: Models) -> bool:
    """Whether the layer, any layer inside it, or any ancestor is compiled."""
    hidden = inside_compiled(models)
    return any(
        id(part) in hidden or _runs_compiled(part, models.compiled) for _, part in layers_of(layer)
    )


def _candidates(spec: Json, models: Models) -> Iterator[tuple[Module, Statement | None]]:
    for layer in all_layers(models):
        if spec["on"] == "layer":
            if matches(spec["layer"], layer, models):
                yield layer, None
        elif statement := statement_at(layer, spec["file"], spec["line"]):
            yield layer, statement


def _check_visible(layer: Module, statement: Statement | None, models: Models) -> None:
    if only_holds_layers(layer):
        name = title(layer, models)
        raise Refusal("never-called", f"{name} only holds layers. Break on those: {name}.*")
    if statement and not (statement.always_runs or statement.computes):
        message = "This line is in a branch and computes nothing, so it cannot be seen to run."
        raise Refusal("never-called", f"{message} Move the breakpoint to a tensor operation.")


def _term(node: Json, layer: Module, models: Models) -> tuple[Json, Target]:
    path, name = path_of(node["of"]), title(layer, models)
    target = find(node["of"]["path"], [layer], models)
    if target is None or not target.name:
        advice = "A condition can use input, output, grad, parameters, and those of inner layers."
        raise Refusal("unknown-tensor", f"{name} has no tensor {path}. {advice}")
    if target.is_activation and not any(target.layer is part for part in layer.modules()):
        raise Refusal("unknown-tensor", f"{path} is not inside {name}. Break on that layer.")
    return node, target


def _no_match(spec: Json) -> Refusal:
    if spec["on"] == "layer":
        message = f"No layer matches {spec['layer']}. Use a path from the Layers view, or a glob."
    else:
        message = (
            "This line is not in the forward of any layer of the run. Ulpscope stops on layers, "
            "and a Python debugger can be attached beside it for other lines."
        )
    return Refusal("unknown-layer", message)
