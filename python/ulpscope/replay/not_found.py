"""Builds the finding for a fault whose origin was not found, with the reason and the suspects."""

from ..core import kinds
from ..core.findings import Explanation, Finding, Phase
from ..core.frames import Frame, Stack
from ..observe.collective_count import world_size
from ..observe.source import within
from .model_call import ModelCall
from .search import SEARCH_SECONDS, Search


def not_found(
    search: Search,
    layer: Frame | None,
    step: int,
    stack: Stack,
    *,
    loss_finite: bool,
    before_reduction: bool,
) -> Finding:
    """Builds the finding. `layer` is the first seen to fail, and `stack` is the update's."""
    call, end = search.trace.suspect, search.dead_end
    if end and end.operation and end.operation.stack and not layer:
        stack = end.operation.stack
    elif call:
        stack = within((layer or call.label,), call.stack)
    where = f"{layer.name} is the first layer to fail" if layer else "the origin was not found"
    if before_reduction:
        inside = f", in {layer.name}" if layer else ""
        where = f"on this rank they were so before the all-reduce{inside}"
    elif search.frozen:
        where = f"so is the output of {search.frozen.label.name}, which is frozen"
    what = "The gradients are" if loss_finite else "The loss is"
    why, fix = _reason(search, loss_finite, before_reduction)
    explanation = Explanation(kinds.NON_FINITE, f"{what} not finite, and {where}. {why}", fix)
    # A layer's output cannot hold what the loss code received, but its gradient can.
    may_be_received = search.trace.loss_code.missed_collective and (loss_finite or not layer)
    phase: Phase = "backward" if loss_finite else "forward"
    return Finding(explanation, phase, step, stack, may_be_received=may_be_received)


def _reason(search: Search, loss_finite: bool, is_local: bool) -> tuple[str, str | None]:
    call, end = search.trace.suspect, search.dead_end
    if call and call.failure:
        why = f"The step could not be replayed, because {call.failure}."
        if world_size() > 1 and not is_local and (loss_finite or _has_split_layers(call)):
            why += " It may have begun on another rank."
        return why, _if_unreplayed(call)
    if end and end.value.role == "input":
        return "The model's input was overwritten, so it may not have held the value at first.", (
            "Give the model a clone of its input, and run again."
        )
    if end and end.value.role == "parameter":
        return "An earlier pass of this step failed, and the weights are no longer finite.", (
            "Look for the origin in that pass: stop the script when its loss is not finite."
        )
    if end and end.came_from_outside and end.value.role is None:
        return "A tensor that is read here holds it, but the failing call may have stored it.", (
            "Check the state that the model keeps between calls with torch.isfinite, before a call."
        )
    if end and not (call and call.is_compiled and call.live):
        return "It comes out of code that the probe cannot follow, just before this line.", (
            "If that code is compiled, run it uncompiled to get the line. If it runs before the "
            "step's first model call, check its result with torch.isfinite."
        )
    if search.is_out_of_time:
        return f"Its {SEARCH_SECONDS:g} seconds for replays ran out before the last one.", None
    if search.trace.dropped_calls:
        return "It may lie in one of the first micro-batches, which were too many to keep.", None
    if call is None:
        return "It lies in code that the probe cannot follow.", None
    if loss_finite and not call.has_own_gradients:
        return "The gradient of the model's output was too large to keep for a replay.", None
    fix = f"Suspect {suspects(call, in_backward=loss_finite, is_local=is_local)}."
    return "A replay did not reproduce it, so something differed from the step.", fix


def _has_split_layers(call: ModelCall) -> bool:
    weights = (it for layer in call.layers() for it in layer.parameters(recurse=False))
    return call.has_collectives or any(len(getattr(it, "placements", ())) > 1 for it in weights)


def _if_unreplayed(call: ModelCall) -> str | None:
    if call.module is None:
        return "Stop with an exception or with sys.exit, so that the model is there for a replay."
    if not call.needs_force:
        return None
    return (
        "Such a replay is made only on request. Attach an editor with a NaN breakpoint, or run "
        "with --on-fault pause, and step through the model at the stop."
    )


def suspects(call: ModelCall, *, in_backward: bool, is_local: bool = False) -> str:
    """Lists what could make a step fail while its replay passes, given the evidence."""
    is_random = call.draws_when_compiled
    found = {
        "the random numbers of compiled code, which a replay does not repeat": is_random,
        "a compiled kernel, since the replay ran uncompiled": call.is_compiled and not is_random,
        "the input, which was overwritten after the call began": call.changes_inputs,
        "state that the model's code changes on each call": call.changes_state,
        "another rank": in_backward and not is_local and world_size() > 1,
        "a gradient hook, or code that changes or adds up gradients": in_backward,
    }
    named = [suspect for suspect, is_possible in found.items() if is_possible]
    has_other = len(named) > (call.is_compiled and not is_random)  # than the compiler
    return ", or ".join(named if has_other else [*named, _CHANGED_SINCE])


# Hardware is not listed, since it cannot be told apart from a context that the replay lacked.
_CHANGED_SINCE = (
    "something that the model reads and that has changed since the call: a variable, a weight, or "
    "a context manager around the call other than torch.autocast"
)
