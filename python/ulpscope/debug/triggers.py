"""Decides which of the editors' breakpoints a step hits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ..core.frames import Frame, Stack
from ..core.gaps import describe
from ..core.log import Json
from ..link.breakpoints import Breakpoint
from ..link.debugger import Debugger
from ..link.refusal import Refusal
from ..observe.measure import to_host
from ..replay.replay import Observer
from ..step.context import Context
from ..step.step import Fault
from .expressions import Value, Variables, evaluate
from .inspection import Inspection
from .layer_watch import LayerWatch, Visit
from .names import title
from .sites import Site, bind

_NOT_CALLED = (
    "It did not run on step {}. It may be unused, called under no_grad, or inside a compiled "
    "function. It will stop the run if it does."
)
_REENTRANT = (
    "A condition cannot see the grad of {}, which runs in a reentrant checkpoint. Use weight.grad, "
    "or checkpoint with use_reentrant=False."
)


@dataclass(frozen=True)
class Hit:
    breakpoint: Breakpoint
    reason: str  # of the `stopped` event
    fault: Fault | None = None
    visit: Visit | None = None
    message: str | None = None

    @property
    def stack(self) -> Stack | None:
        if self.visit is None:
            return self.fault.stack if self.fault else None
        stack, statement = self.visit.site.stack or (), self.visit.site.statement
        if not (stack and statement):
            return stack
        return (stack[0].at(Frame("", statement.code.co_filename, statement.lines[0])), *stack[1:])


class Triggers:
    def __init__(self, context: Context, debugger: Debugger) -> None:
        self._context = context
        self._debugger = debugger
        self._sites: dict[Breakpoint, list[Site]] = {}
        self._bound_to: object = None
        self._never_reached: set[Breakpoint] = set()
        self._watched: list[Breakpoint] = []
        self._watch: LayerWatch | None = None

    @property
    def has_sites(self) -> bool:
        """Whether layers are still bound or watched, if only for a breakpoint that is gone."""
        return bool(self._sites or self._watch)

    def observers(self, step: int) -> list[Observer]:
        """Returns the step's observers: none unless a layer or line breakpoint could be hit."""
        self._end_watch()
        self.bind()
        self._watched = [b for b, sites in self._sites.items() if sites and self._may_hit(b, step)]
        if not self._watched:
            return []
        sites = (site for breakpoint in self._watched for site in self._sites[breakpoint])
        self._watch = LayerWatch(sites, self._context)
        return [self._watch]

    def bind(self) -> None:
        """Finds the layers of new breakpoints, and of all of them when the models have changed."""
        wanted = [b for b in self._debugger.breakpoints if b.on in ("layer", "line")]
        models = self._context.models.items() if wanted else []
        shape = [id(model) for _, model in models], len(self._context.models.compiled)
        known = self._sites if shape == self._bound_to else {}
        self._sites = {b: known[b] if b in known else self._bind(b) for b in wanted if models}
        self._never_reached.intersection_update(self._sites)
        self._bound_to = shape

    def needs_origin(self, finding: int | None, step: int) -> bool:
        """Whether some editor may stop on this step, should this cause recur."""
        return any(
            b.on == "nonFinite" and finding not in b.editor.stopped_for and self._may_hit(b, step)
            for b in self._debugger.breakpoints
        )

    def hits(self, step: Inspection, faults: list[Fault]) -> list[Hit]:
        """Returns the step's hits: faults first, then layers in the order they were called."""
        hits = [
            hit
            for breakpoint in self._debugger.breakpoints
            for hit in self._candidates(breakpoint, step, faults)
            if self._is_hit_on_step(hit, step)
        ]
        hits.sort(key=lambda hit: (hit.reason != "fault", hit.fault is None))
        return hits + self._layer_hits(step)

    def _bind(self, breakpoint: Breakpoint) -> list[Site]:
        try:
            sites = bind(breakpoint, self._context.models)
        except Exception as error:
            breakpoint.report(_problem(error))
            return []
        breakpoint.report(None)
        self._never_reached.add(breakpoint)
        return sites

    def _may_hit(self, breakpoint: Breakpoint, step: int) -> bool:
        try:
            known = {"step": step, "rank": self._context.identity.rank}
            return not breakpoint.condition or evaluate(breakpoint.condition, known) is not False
        except Exception as error:
            breakpoint.report(_problem(error))
            return False

    def _candidates(
        self, breakpoint: Breakpoint, step: Inspection, faults: list[Fault]
    ) -> Iterator[Hit]:
        vitals, number = step.update.vitals, step.update.step.number
        if breakpoint.on in ("nonFinite", "silent"):
            for fault in faults:
                is_reported = fault.finding.id in breakpoint.editor.stopped_for
                if not is_reported and fault.is_non_finite == (breakpoint.on == "nonFinite"):
                    yield Hit(breakpoint, "fault" if fault.is_non_finite else "silent", fault)
        elif breakpoint.on == "skipped" and vitals.skipped and breakpoint.once(number):
            scale = f" at a loss scale of {vitals.loss_scale:g}" if vitals.loss_scale else ""
            message = f"The gradients are not finite{scale}, so this update is skipped."
            yield Hit(breakpoint, "skipped", message=message)
        elif breakpoint.on == "spike" and step.update.spike and breakpoint.once(number):
            yield Hit(breakpoint, "spike", message=step.update.spike)

    def _is_hit_on_step(self, hit: Hit, step: Inspection) -> bool:
        finding = hit.fault.finding if hit.fault else None
        place = finding.place if finding else Frame("")
        kind = finding.kind.name if finding else ""
        about = {"layer": place.name if place.model else "", "kind": kind}
        at = {"model": place.model, "module": place.module}
        return _counts_as_hit(
            hit.breakpoint, {**step.variables, **about}, lambda n: step.measure(n, at)
        )

    def _layer_hits(self, step: Inspection) -> list[Hit]:
        watched, visits = self._watched, self._end_watch()
        if not watched:
            return []
        visits = [visit for visit in visits if visit.reached]
        self.bind()  # the step may have shown a model to be compiled
        reached = {visit.site.breakpoint for visit in visits}
        self._note_reached(watched, reached, step.update.step.number)
        for visit in visits:
            if visit.misses_gradient:
                name = title(visit.site.layer, self._context.models)
                visit.site.breakpoint.report(_REENTRANT.format(name))
            for node, target in visit.site.terms:
                if not target.is_activation:
                    visit.measure(node, target.stored(self._context.optimizers))
        scalars = [v for visit in visits for v in visit.values.values() if isinstance(v, Tensor)]
        numbers = dict(zip(map(id, scalars), to_host(scalars), strict=True))

        def holds(visit: Visit) -> bool:
            def measure(node: Json) -> Value:
                if isinstance(value := visit.values.get(id(node)), Exception):
                    raise value
                return numbers.get(id(value))

            variables = {**step.variables, "layer": title(visit.site.layer, self._context.models)}
            return _counts_as_hit(visit.site.breakpoint, variables, measure)

        current = [visit for visit in visits if visit.site.breakpoint in self._sites]
        return [Hit(v.site.breakpoint, "breakpoint", visit=v) for v in current if holds(v)]

    def _note_reached(self, watched: list[Breakpoint], reached: set[Breakpoint], step: int) -> None:
        for breakpoint in self._never_reached.intersection(watched):
            if self._sites[breakpoint]:
                breakpoint.report(None if breakpoint in reached else _NOT_CALLED.format(step))
        self._never_reached -= reached

    def _end_watch(self) -> list[Visit]:
        watch, self._watch, self._watched = self._watch, None, []
        if watch is None:
            return []
        watch.close()
        return watch.visits


def _counts_as_hit(
    breakpoint: Breakpoint, variables: Variables, measure: Callable[[Json], Value]
) -> bool:
    """Checks the condition and the hit count. An error in either is reported, and is no hit."""
    try:
        if breakpoint.condition and evaluate(breakpoint.condition, variables, measure) is not True:
            return False
        breakpoint.hits += 1
        counted = breakpoint.spec.get("hitCondition")
        return not counted or evaluate(counted, {**variables, "hits": breakpoint.hits}) is True
    except Exception as error:
        breakpoint.report(_problem(error))
        return False


def _problem(error: Exception) -> str:
    return str(error) if isinstance(error, Refusal) else f"It failed with {describe(error)}."
