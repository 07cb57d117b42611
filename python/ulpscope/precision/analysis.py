"""Makes a profile from a tape: the error, the floor, the shares, and the lines that avoid it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection

from ..observe.measure import dtype_name
from . import local
from .local import Count, Watched
from .plan import Graph, Plan
from .profile import LocalError, Profile, Remedy
from .shares import Nudged, Recorded, Reference, errors_of
from .split import split
from .store import Abandoned, Store
from .sums import distance, norm
from .tape import Line, Op, Place, Tape, is_narrow

LARGE_ERROR = 0.05
_LARGE_OVER_A_LOW_FLOOR, _LOW_FLOOR = 0.02, 8.0  # the error, and how many times the floor it is
_AVOIDED = 2.5  # how many times smaller an error must get, to count as avoidable
# A product is what the dtype was chosen for. It is blamed only for an error this large, and only
# if it is a small part of all products.
_LARGE_IN_A_PRODUCT, _FEW_PRODUCTS = 0.25, 0.25
_MANY_FLIPS, _MIN_FLIPS = 0.1, 4
_FEW_SAMPLES = 0.25
_MAX_SUSPECTS, _MAX_REMEDY_LINES = 6, 4
_MAX_LOCAL_TRIALS = 8
_NEGLIGIBLE = 1e-6  # float32's own noise
_USUAL_RUNS = 4
# What an operation may need for each element of its largest tensor, with its backward and copies.
_BYTES_PER_ELEMENT = 48
_LEAST_PART = 1 << 16

# Told the share of the work that is done. It may raise, which ends the profile.
Progress = Callable[[float], None]


class Analysis:
    def __init__(self, tape: Tape, store: Store, progress: Progress) -> None:
        devices = {ref.value.device for _, ref in tape.gradients}
        room = min((store.room(device) for device in devices), default=0)
        self._graph = Graph(split(tape, max(room // _BYTES_PER_ELEMENT, _LEAST_PART)))
        self._store = store
        self._progress = progress
        self._expected_runs = _USUAL_RUNS
        self._profile = Profile(unseen=tape.unseen, without_gradient=tape.without_gradient)
        self._trials: dict[frozenset[Op], float] = {}

    def profile(self, *, confirmations: int) -> Profile:
        """`confirmations` is how many of the first lines to try in float32, even if all is well."""
        graph, profile = self._graph, self._profile
        if not graph.backwards:
            raise Abandoned("no backward pass that led to its gradients could be recorded")
        if not any(op.rounds for op in graph.ops):
            return profile
        self._expected_runs += confirmations
        self._plan = graph.plan()
        recorded = Recorded(self._store, graph)
        self._run(recorded, self._plan)
        self._roundings = recorded.roundings
        through_constants = graph.plan(through_constants=True)
        self._reference = Reference(self._store, graph, self._roundings)
        self._run(self._reference, through_constants)
        profile.error = self._error(recorded, profile.weights)
        self._describe(recorded)
        self._share_out(recorded, through_constants)
        floor = Watched(self._store, graph, lambda op: op not in graph.floor)
        self._run(floor, self._plan)
        profile.floor = self._error(floor)
        floor.values.clear()
        for line in list(profile.line_shares())[:confirmations]:
            self._error_with([line])
        if profile.error >= min(
            LARGE_ERROR, max(_LARGE_OVER_A_LOW_FLOOR, _LOW_FLOOR * profile.floor)
        ):
            profile.remedy = self._remedy()
        self._count_flips(recorded, floor)
        self._count_samples(recorded)
        return profile

    def _run(self, run: Watched, plan: Plan) -> None:
        done = self._profile.runs
        self._expected_runs = max(self._expected_runs, done + 1)
        run.run(plan, lambda share: self._progress((done + share) / self._expected_runs))
        self._profile.runs += 1

    def _error(self, run: Watched, each: list[tuple[str, float]] | None = None) -> float:
        """The relative L2 error of what the optimizer gets. `each` is given every weight's own."""
        errors: dict[str, float] = defaultdict(float)
        truths: dict[str, float] = defaultdict(float)
        for name, ref in self._graph.tape.gradients:  # A large weight's comes in pieces.
            self._store.make_room(ref.value.device, 8 * ref.value.size)
            truth = self._reference.read(ref)
            errors[name] = math.hypot(errors[name], distance(run.read(ref), truth))
            truths[name] = math.hypot(truths[name], norm(truth))
        total = math.hypot(*truths.values())
        if not math.isfinite(total):
            raise Abandoned("its gradients are not finite in float32 either")
        if each is not None:
            # Some gradients are zero but for noise, such as that of the bias of attention's keys.
            each += [(name, errors[name] / it) for name, it in truths.items() if it > 1e-4 * total]
            each.sort(key=lambda row: -row[1])
        return math.hypot(*errors.values()) / total if total else float(any(errors.values()))

    def _describe(self, recorded: Recorded) -> None:
        graph, profile = self._graph, self._profile
        profile.dtypes = sorted({_format_of(op) for op in graph.ops if op.rounds})
        gradients = graph.tape.gradients
        profile.is_zeroed = profile.error > 0 and not any(
            recorded.read(ref).any() for _, ref in gradients
        )
        for op in graph.ops:
            if op.is_fixed:
                profile.unseen.setdefault(f"{op.name} in float32", op.place)
        if recorded.mismatch > max(LARGE_ERROR, min(profile.error, 1) / 2):
            profile.is_faithful = False
            what = f"what makes the live gradients differ by {recorded.mismatch:.0%} from the rerun"
            profile.unseen[what] = None

    def _share_out(self, recorded: Recorded, plan: Plan) -> None:
        graph, profile, roundings = self._graph, self._profile, self._roundings
        errors, length, truth = errors_of(recorded, self._reference, graph)
        recorded.values.clear()
        weights: dict[Op, float] = {}
        raw_error = length / truth if truth else 0.0
        if _NEGLIGIBLE < raw_error < math.inf:
            nudged = Nudged(self._reference, errors)
            self._run(nudged, plan)
            scale = nudged.step * length**2
            weights = {
                op: (it - self._reference.sums[op]) / scale for op, it in nudged.sums.items()
            }
            profile.explained = sum(weights.values())
        roundings.values.clear()
        roundings.gradients.clear()
        before = _by_place(weights)
        # An overflow is no small change. It takes whatever the small ones leave unexplained.
        overflows = [op for op in roundings.overflows if op not in graph.after_backward]
        if overflows and raw_error >= LARGE_ERROR:
            before[overflows[0].place] += max(1 - sum(before.values()), 0)
        # What clipping adds is split by the size of each of its roundings.
        sizes = roundings.sizes
        after = _by_place({op: min(sizes.get(op, 0), 1e3) ** 2 for op in graph.after_backward})
        added = 0.0
        if after and raw_error < profile.error:
            added = 1 - (raw_error / profile.error) ** 2
        shares: dict[Place, float] = defaultdict(float)
        for part, whole in ((before, 1 - added), (after, added)):
            total = sum(part.values())
            for place, weight in part.items():
                shares[place] += whole * weight / total
        profile.shares = dict(shares)
        for op in graph.ops:
            if sizes.get(op) and op.name not in profile.ops.setdefault(op.place.line, []):
                profile.ops[op.place.line].append(op.name)
        self._swings: dict[Line, float] = defaultdict(float)
        swing = sum(abs(it) for it in weights.values() if math.isfinite(it)) or 1.0
        for op, weight in weights.items():
            if math.isfinite(weight):
                self._swings[op.place.line] += abs(weight) * (1 - added) / swing

    def _error_with(self, lines: Collection[Line], *, with_products: bool = True) -> float:
        floor = () if with_products else self._graph.floor
        wide = frozenset(op for op in self._graph.ops if op.place.line in lines and op not in floor)
        if wide not in self._trials:
            run = Watched(self._store, self._graph, wide.__contains__)
            self._run(run, self._plan)
            self._trials[wide] = self._error(run)
        if len(lines) == 1 and not any(op.place.line in lines for op in floor):
            self._profile.in_float32[next(iter(lines))] = self._trials[wide]
        return self._trials[wide]

    def _remedy(self) -> Remedy | None:
        """The fewest of the first lines that avoid most of the error, if up to four do."""
        profile, overflows = self._profile, self._roundings.overflows
        goal = profile.error / _AVOIDED if math.isfinite(profile.error) else 1.0
        may_blame_products = profile.error >= _LARGE_IN_A_PRODUCT
        if profile.floor > goal and not (may_blame_products or overflows):
            return None
        overflowing = [op.place.line for op in overflows[:1]]
        if profile.floor > goal and not overflows:
            goal /= 2  # Where the floor is high, any change of rounding moves the error a lot.

        def left_by(lines: list[Line]) -> float:
            others = [line for line in lines if line not in overflowing]
            products = not others or (may_blame_products and self._may_promote(others))
            if profile.floor > goal and not products:
                return math.inf
            return self._error_with(lines, with_products=products)

        lines: list[Line] = []
        for suspect in list(dict.fromkeys([*overflowing, *self._likely_lines()]))[:_MAX_SUSPECTS]:
            left = left_by([*lines, suspect])
            if left < math.inf or not math.isfinite(profile.error):
                lines.append(suspect)
            if left > goal:
                continue
            for line in lines[:-1]:
                if left_by(fewer := [it for it in lines if it != line]) <= goal:
                    lines = fewer
            if len(lines) > _MAX_REMEDY_LINES:
                return None
            self._credit(lines, left_by(lines))
            return self._describe_remedy(lines, left_by(lines), self._graph.ops)
        return None

    def _likely_lines(self) -> list[Line]:
        """The lines with large shares, and those next to the first, which may undo its gain."""
        # Where the error is far from linear, a large estimate of either sign marks a suspect.
        shares = self._profile.line_shares()
        sizes = {it: max(shares.get(it, 0), self._swings[it]) for it in (*shares, *self._swings)}
        ranked = sorted(sizes, key=lambda it: -sizes[it])
        own = [op for op in self._graph.ops if op.place.line in ranked[:1]]
        made = {ref.value for op in own for ref in op.results}
        read = {ref.value for op in own for ref in op.operands}
        neighbours = [
            op.place.line
            for op in self._graph.ops
            if op.rounds
            and not op.is_exact
            and (any(it.value in made for it in op.operands) or op.results[0].value in read)
        ]
        large, small = ([it for it in ranked if sizes[it] >= least] for least in (0.1, 0.02))
        return [*large, *neighbours, *small]

    def _credit(self, lines: list[Line], left: float) -> None:
        """Scales the estimated shares, so that these lines together have what was measured."""
        profile = self._profile
        for op in self._graph.ops:
            if op.place.line in lines and op.rounds:
                profile.shares.setdefault(op.place, 1e-9)
        theirs = sum(share for place, share in profile.shares.items() if place.line in lines)
        rest = sum(profile.shares.values()) - theirs
        kept = (left / profile.error) ** 2
        for place, share in profile.shares.items():
            whole, part = (1 - kept, theirs) if place.line in lines else (kept, rest)
            profile.shares[place] = whole * share / part if part > 0 else 0.0

    def _may_promote(self, lines: list[Line]) -> bool:
        """Whether most of the step's products keep their dtype with these lines in float32."""
        floor = {op.whole or op for op in self._graph.floor}
        work = {op: op.results[0].numel * max(op.operands[0].shape[-1:], default=1) for op in floor}
        moved = sum(size for op, size in work.items() if op.place.line in lines)
        return moved <= _FEW_PRODUCTS * sum(work.values())

    def _describe_remedy(self, lines: list[Line], left: float, ops: list[Op]) -> Remedy:
        roundings, shares = self._roundings, self._profile.shares
        ops = [op for op in ops if op.place.line in lines and op.rounds]
        blamed = []
        # Each of the lines is needed, so the origin is the overflow or else the first to run.
        for line in dict.fromkeys(
            op.place.line for op in (*roundings.overflows, *ops) if op in ops
        ):
            own = [op for op in ops if op.place.line == line]
            overflow = next((op for op in roundings.overflows if op in own), None)
            rank = lambda op: (shares.get(op.place, 0), roundings.sizes.get(op, 0))  # noqa: E731
            blamed.append(overflow or max(own, key=rank))
        first = blamed[0]
        results = {ref.value for op in ops for ref in op.results}
        cancelling = (
            op.place.line
            for op in self._graph.ops
            if op in roundings.cancellations and any(it.value in results for it in op.operands)
        )
        return Remedy(
            [op.place for op in blamed],
            left,
            first.name,
            "optimizer" if first in self._graph.after_backward else "forward",
            _format_of(first),
            first in roundings.overflows,
            next(cancelling, None),
        )

    def _count_flips(self, recorded: Watched, floor: Watched) -> None:
        reference, found = self._reference, self._profile.flips
        counted = sorted(local.flips(recorded, reference).values(), key=lambda it: -it[1].share)
        for op, count in counted:
            if not count.wrong:
                break
            least = local.flips_at(op, floor, reference)
            found.append(LocalError(op.place, op.name, count, least))
            is_many = count.wrong >= _MIN_FLIPS and count.share >= _MANY_FLIPS
            # The order of near ties is seldom what a sort is for.
            is_avoidable = least.share * 2 * _AVOIDED <= count.share and "sort" not in op.name
            if is_many and is_avoidable and not any(it.remedy for it in found):
                found[-1].remedy = self._local_remedy(op, count, local.flips_at)

    def _count_samples(self, recorded: Watched) -> None:
        found = self._profile.samples
        for op in recorded.rows:
            count = local.bad_samples_at(op, recorded, self._reference)
            if count.wrong and not any(it.place == op.place for it in found):
                found.append(LocalError(op.place, op.name, count))
                # Later ones follow from the first, as a rule. An error in many samples shows in
                # the gradients if it matters.
                if len(found) == 1 and count.share <= _FEW_SAMPLES:
                    found[0].remedy = self._local_remedy(op, count, local.bad_samples_at)

    def _local_remedy(
        self, op: Op, count: Count, measure: Callable[[Op, Watched, Watched], Count]
    ) -> Remedy | None:
        """Tries the nearest lines that lead to an operation, each alone and then together."""
        plan = self._graph.plan_for(op)
        ops = [task.op for task in plan.tasks if task.op and self._roundings.sizes.get(task.op)]
        nearest = list(dict.fromkeys(it.place.line for it in reversed(ops)))
        nearest = [line for line in nearest if self._may_promote([line])][:_MAX_REMEDY_LINES]
        trials = [[line] for line in nearest]
        trials += [nearest[:size][::-1] for size in range(2, len(nearest) + 1)]
        for lines in trials[:_MAX_LOCAL_TRIALS]:
            run = Watched(self._store, self._graph, lambda it: it.place.line in lines)  # noqa: B023
            self._run(run, plan)
            left = measure(op, run, self._reference)
            if left.total and left.share * 2 * _AVOIDED <= count.share:
                return self._describe_remedy(lines, left.share, ops)
        return None


def _by_place(weights: dict[Op, float]) -> dict[Place, float]:
    """Sums by place. One whose roundings happen to offset the others' has no share."""
    totals: dict[Place, float] = defaultdict(float)
    for op, weight in weights.items():
        totals[op.place] += weight
    return defaultdict(float, {place: it for place, it in totals.items() if 0 < it < math.inf})


def _format_of(op: Op) -> str:
    op = op.whole or op
    dtypes = (ref.value.dtype for ref in (*op.results, *op.operands))
    return next((dtype_name(dtype) for dtype in dtypes if is_narrow(dtype)), "tf32")
