"""Makes a profile from a tape: the error, the floor, the shares, and the lines that avoid it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

from . import local, real_gradients, remedies
from .local import Count, Watched
from .plan import needed
from .profile import Focus, LocalError, Profile, Remedy
from .remedies import MAX_LINES, may_promote
from .repeats import Reordered
from .shares import Nudged, Recorded, errors_of
from .store import Abandoned, Held, Store
from .sums import norm
from .tape import Line, Op, Place, Tape, Value
from .trials import Errors, Progress, Trials

LARGE_ERROR = 0.05
_LARGE_OVER_A_LOW_FLOOR, _LOW_FLOOR = 0.02, 8.0  # the error, and how many times the floor it is
_AT_THE_FLOOR = 1.25  # times the floor
_AVOIDED = 2.5  # how many times smaller an error must get, to count as avoidable
# A product is what the dtype was chosen for. It is blamed only if it is a small part of all
# products, and for an error of at least this size that it makes so many times smaller.
_IN_A_PRODUCT = ((0.25, 5.0), (0.1, 10.0))
_LARGE_IN_THE_LOSS, _LARGE_IN_A_WEIGHT = 0.1, 0.25
_MIN_WEIGHT = 16  # values; a few may all be near zero by chance
_MANY_FLIPS, _MIN_FLIPS = 0.1, 4
_FLIPS_IN_A_PRODUCT = 0.25
_FEW_SAMPLES = 0.25
_MAX_LOCAL_TRIALS = 8
_NEGLIGIBLE = 1e-6  # float32's own noise
_USUAL_RUNS = 4
_OTHER_ROUNDINGS = 2.0  # times the floor, or the measured effect of last bits


class Analysis:
    def __init__(self, tape: Tape, store: Store, progress: Progress, confirmations: int) -> None:
        """`confirmations` is how many of the first lines to try in float32, even if all is well."""
        self._trials = Trials(tape, store, progress, _USUAL_RUNS + confirmations)
        self._graph, self._store = self._trials.graph, store
        self._confirmations = confirmations
        self._profile = Profile(unseen=tape.unseen, without_gradient=tape.without_gradient)

    def profile(self) -> Profile:
        graph, trials, profile = self._graph, self._trials, self._profile
        if not graph.backwards:
            raise Abandoned("no backward pass that led to its gradients could be recorded")
        if not any(op.rounds for op in graph.ops):
            return profile
        recorded = trials.begin()
        self._roundings, self._reference = trials.roundings, trials.reference
        errors = trials.errors_of(recorded)
        profile.error = errors.total
        profile.weights = sorted(errors.by_weight.items(), key=lambda row: -row[1])
        self._describe(recorded)
        self._share_out(recorded)
        floor = Watched(self._store, graph, lambda op: op not in graph.floor)
        trials.run(floor, trials.plan)
        least = trials.errors_of(floor)
        profile.floor = least.total
        floor.values.clear()
        self._compare_with_live(recorded)
        # With a small error at its floor there is nothing to gain, as the first line shows.
        is_sound = profile.error < min(_LARGE_OVER_A_LOW_FLOOR, _AT_THE_FLOOR * profile.floor)
        for line in list(profile.line_shares())[: self._confirmations][: 1 if is_sound else None]:
            trials.with_lines([line])
        if profile.error >= min(
            LARGE_ERROR, max(_LARGE_OVER_A_LOW_FLOOR, _LOW_FLOOR * profile.floor)
        ):
            profile.remedy = self._remedy()
        if profile.is_faithful and not profile.remedy and math.isfinite(profile.error):
            profile.loss = self._focus_on_loss(errors, least)
            profile.weight = None if profile.loss else self._focus_on_weight(errors, least)
        self._count_flips(recorded, floor)
        self._count_samples(recorded)
        profile.runs, profile.in_float32 = trials.runs, trials.in_float32
        return profile

    def _describe(self, recorded: Recorded) -> None:
        graph, profile = self._graph, self._profile
        profile.dtypes = sorted({remedies.format_of(op) for op in graph.ops if op.rounds})
        gradients = graph.tape.gradients
        profile.is_zeroed = profile.error > 0 and not any(
            recorded.read(ref).any() for _, ref in gradients
        )
        for op in graph.ops:
            if op.is_fixed:
                profile.unseen.setdefault(f"{op.name} in float32", op.place)

    def _compare_with_live(self, recorded: Recorded) -> None:
        """Rounding's effect may lie in few directions, so one measure of it can be far too low."""
        profile, mismatch = self._profile, recorded.mismatch
        floor = min(profile.floor, 1) if math.isfinite(profile.floor) else 0
        allowed = max(min(profile.error, 1) / 2, _OTHER_ROUNDINGS * floor)

        def noise() -> float:
            return _OTHER_ROUNDINGS * self._rounding_noise(recorded)

        if derived := self._graph.tape.derived:
            what = real_gradients.confirm(derived, recorded, allowed, dict(profile.weights), noise)
            profile.unseen[what] = None
        elif mismatch > max(allowed, LARGE_ERROR) and mismatch > noise():
            profile.is_faithful = False
            what = f"what makes the live gradients differ by {mismatch:.0%} from the rerun"
            profile.unseen[what] = None

    def _rounding_noise(self, recorded: Recorded) -> float:
        """How far the gradients move when the products' last bits change, as in another order."""
        other = Reordered(self._store, self._graph)
        self._trials.run(other, self._trials.plan)
        return recorded.distance_to(other)

    def _share_out(self, recorded: Recorded) -> None:
        graph, profile, roundings = self._graph, self._profile, self._roundings
        errors, length, truth = errors_of(recorded, self._reference, graph)
        recorded.values.clear()
        weights: dict[Op, float] = {}
        raw_error = length / truth if truth else 0.0
        if _NEGLIGIBLE < raw_error < math.inf:
            weights = self._shares_of(errors, length)
            profile.explained = sum(weights.values())
            weights.update(self._shares_in_custom(weights, 1 - profile.explained))
        self._errors = errors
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

    def _shares_of(self, errors: dict[Value, Held], length: float) -> dict[Op, float]:
        """Each operation's share of these gradients' errors, whose norm is `length`."""
        nudged = Nudged(self._reference, errors)
        self._trials.run(nudged, self._trials.plan_through_constants.without_update())
        scale = nudged.step * length**2
        return {op: (it - self._reference.sums[op]) / scale for op, it in nudged.sums.items()}

    def _shares_in_custom(self, known: dict[Op, float], rest: float) -> dict[Op, float]:
        """Nothing differentiates a custom backward, so its roundings share the rest by size."""
        results = [seed.computed.value for seed in self._graph.seeds if seed.computed]
        ops = [it for it in needed(self._graph.entries, results) if isinstance(it, Op)]
        inside = (op for op in ops if not op.flows)
        sizes = {op: min(self._roundings.sizes.get(op, 0), 1e3) ** 2 for op in inside}
        total = sum(sizes.values())
        if not (total and rest > 0):
            return {}
        return {op: known.get(op, 0) + rest * size / total for op, size in sizes.items()}

    def _remedy(self) -> Remedy | None:
        profile, overflows = self._profile, self._roundings.overflows
        is_finite = math.isfinite(profile.error)
        goal = profile.error / _AVOIDED if is_finite else 1.0
        gain = next((gain for least, gain in _IN_A_PRODUCT if profile.error >= least), None)
        if profile.floor > goal and not overflows:
            if gain is None:
                return None
            # Where the floor is high, any change of rounding moves the error a lot.
            goal = profile.error / gain if is_finite else goal
        overflowing = [op.place.line for op in overflows[:1]]

        def left_by(lines: list[Line]) -> float:
            others = [line for line in lines if line not in overflowing]
            products = not others or (gain is not None and may_promote(self._graph, others))
            if profile.floor > goal and not products:
                return math.inf
            return self._trials.with_lines(lines, with_products=products).total

        # Where the error is far from linear, a large estimate of either sign marks a suspect.
        shares = profile.line_shares()
        sizes = {it: max(shares.get(it, 0), self._swings[it]) for it in (*shares, *self._swings)}
        suspects = [*overflowing, *remedies.with_neighbours(self._graph, sizes)]
        if not (lines := remedies.fewest(suspects, left_by, goal, is_finite=is_finite)):
            return None
        self._credit(lines, left_by(lines))
        return self._describe_remedy(lines, left_by(lines), self._graph.ops)

    def _focus_on_loss(self, errors: Errors, floor: Errors) -> Focus | None:
        """A loss near zero is easily far off, so its lines must harm the gradients too."""
        goal = errors.loss / (2 * _AVOIDED)
        if not (errors.loss >= _LARGE_IN_THE_LOSS and floor.loss <= goal):
            return None
        if errors.total**2 - floor.total**2 < LARGE_ERROR**2:
            return None
        entries = needed(self._graph.entries, self._graph.losses)
        ops = [it for it in entries if isinstance(it, Op) and it not in self._graph.floor]
        nearest = (op.place.line for op in reversed(ops) if self._roundings.sizes.get(op))
        return self._focus("the loss", lambda it: it.loss, errors, list(nearest))

    def _focus_on_weight(self, errors: Errors, floor: Errors) -> Focus | None:
        """Adam gives each weight a step of the same size, however small its gradient is."""
        sizes: dict[str | None, int] = defaultdict(int)
        for value in self._errors:
            sizes[value.name] += value.size
        for name, error in self._profile.weights:
            is_large = error >= max(_LARGE_IN_A_WEIGHT, _AVOIDED * errors.total)
            is_avoidable = floor.by_weight[name] * 2 * _AVOIDED <= error
            if is_large and is_avoidable and sizes[name] >= _MIN_WEIGHT:
                own = {value: it for value, it in self._errors.items() if value.name == name}
                if not (length := math.hypot(*(norm(it.get()) for it in own.values()))):
                    return None
                lines: dict[Line, float] = defaultdict(float)
                for op, share in self._shares_of(own, length).items():
                    lines[op.place.line] += abs(share) if math.isfinite(share) else 0
                suspects = remedies.with_neighbours(self._graph, lines)
                measure = lambda it: it.by_weight[name]  # noqa: B023, E731
                return self._focus(f"the gradient of {name}", measure, errors, suspects)
        return None

    def _focus(
        self, name: str, measure: Callable[[Errors], float], errors: Errors, suspects: list[Line]
    ) -> Focus | None:
        def left_by(lines: list[Line]) -> float:
            return measure(self._trials.with_lines(lines, with_products=False))

        error = measure(errors)
        if not (
            lines := remedies.fewest(suspects, left_by, error / (2 * _AVOIDED), is_finite=True)
        ):
            return None
        return Focus(name, error, self._describe_remedy(lines, left_by(lines), self._graph.ops))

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

    def _describe_remedy(self, lines: list[Line], left: float, ops: list[Op]) -> Remedy:
        ops = [op for op in ops if op.place.line in lines]
        return remedies.describe(self._graph, self._roundings, self._profile.shares, ops, left)

    def _count_flips(self, recorded: Watched, floor: Watched) -> None:
        reference, found = self._reference, self._profile.flips
        counted = sorted(local.flips(recorded, reference).values(), key=lambda it: -it[1].share)
        for op, count in counted:
            if not count.wrong:
                break
            least = local.flips_at(op, floor, reference)
            found.append(LocalError(op.place, op.name, count, least))
            is_many = count.wrong >= _MIN_FLIPS and count.share >= _MANY_FLIPS
            is_avoidable = least.share * 2 * _AVOIDED <= count.share
            # A small product may be at fault too. That is tried only for the worst decision.
            is_avoidable |= len(found) == 1 and count.share >= _FLIPS_IN_A_PRODUCT
            # The order of near ties is seldom what a sort is for.
            is_avoidable &= "sort" not in op.name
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
        nearest = [line for line in nearest if may_promote(self._graph, [line])][:MAX_LINES]
        trials = [[line] for line in nearest]
        trials += [nearest[:size][::-1] for size in range(2, len(nearest) + 1)]
        for lines in trials[:_MAX_LOCAL_TRIALS]:
            run = Watched(self._store, self._graph, lambda it: it.place.line in lines)  # noqa: B023
            self._trials.run(run, plan)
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
