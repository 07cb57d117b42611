"""Finds how many layers, taken in a given order, can go to float8 within an error budget."""

import itertools
import math
from collections.abc import Callable, Iterator

from .trials import Effect

_TRIALS = 3  # More are made only while none has fitted.
_CLOSE_ENOUGH = 0.9  # of the budget
_AIM = 0.97


def search(
    errors: list[float], budget: float, measure: Callable[[int], Effect]
) -> Iterator[tuple[int, Effect]]:
    """Yields each count that was tried, with its effect. `errors` has each layer's error alone.

    Independent errors add in squares, which gives the first guess. They are not quite independent,
    so each later guess is corrected by the trials before it, and only a trial counts as fitting.
    """
    sums = itertools.accumulate((error * error for error in errors), initial=0.0)
    predicted = [math.sqrt(it) for it in sums]
    fits, fails = 0, len(errors) + 1
    allowed, before = budget, None
    for trial in itertools.count(1):
        count = sum(it <= allowed for it in predicted[1:])
        if trial > _TRIALS:
            count = min(count, fails // 2)
        count = min(max(count, fits + 1), fails - 1)
        if count <= fits:
            return
        effect = measure(count)
        yield count, effect
        error = effect.gradient_error
        fits, fails = (count, fails) if error <= budget else (fits, count)
        if fits and (trial >= _TRIALS or _CLOSE_ENOUGH * budget <= error <= budget):
            return
        latest = predicted[count], error
        allowed, before = _prediction_at(_AIM * budget, latest, before), latest


def _prediction_at(
    error: float, latest: tuple[float, float], before: tuple[float, float] | None
) -> float:
    """Inverts the power law through two pairs of a predicted and a measured error."""
    predicted, measured = latest
    if not measured:
        return math.inf
    power = 1.0
    if before and before[0] != predicted and all(0 < it < math.inf for it in (*latest, *before)):
        power = math.log(measured / before[1]) / math.log(predicted / before[0])
    return predicted * math.pow(error / measured, 1 / min(max(power, 0.25), 4))
