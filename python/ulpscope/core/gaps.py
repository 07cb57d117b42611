"""Isolates the probe's errors from the job, and reports gaps: what is not being watched."""

import os
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .console import say
from .findings import listed
from .log import Log
from .redact import redact

P = ParamSpec("P")
R = TypeVar("R")

# Without either of these parts, no step is checked.
EVERYTHING = "everything"
STEPS = "the checks on each step"
NO_STEPS = "steps"  # the part named when training goes on and no optimizer step is seen

_MAX_NAMED_STEPS = 8


class Gaps:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._reported: set[str] = set()
        self._failed: set[str] = set()
        self.stopped: set[str] = set()  # those, and the ones suspended until the step ends
        self._out_of_memory_steps: list[int] = []
        self._has_lost_a_step = False
        self.step: Callable[[], int] = lambda: 0  # the one in progress
        # Raised by the script's signal handler, which may run in the middle of the probe's work.
        self.scripts_own_error: Exception | None = None

    def report(self, part: str, message: str, *, unwatched: bool = False) -> None:
        """Reports a gap, once per part. `unwatched` means that whole steps go unchecked."""
        if part not in self._reported:
            self._reported.add(part)
            self._emit(part, message, self.step(), unwatched=unwatched)

    def turn_off(self, part: str, message: str) -> None:
        self._failed.add(part)
        self.stopped.add(part)
        self.report(part, message, unwatched=part in (STEPS, EVERYTHING))

    def ran_out_of_memory(self, part: str) -> None:
        """Suspends a part for the rest of this step, and reports that it ran out of memory."""
        steps, step = self._out_of_memory_steps, self.step()
        should_report = part == STEPS and not self._has_lost_a_step
        self._has_lost_a_step |= part == STEPS
        if part != STEPS:  # That part must keep running, since it calls `step_ends`.
            self.stopped.add(part)
        if step not in steps[-1:]:
            steps.append(step)
            should_report |= len(steps).bit_count() == 1  # on the 1st, 2nd, 4th... such step
        if should_report:
            named = listed(list(map(str, steps)), _MAX_NAMED_STEPS)
            lost = STEPS if self._has_lost_a_step else part
            message = (
                f"The probe ran out of memory on step{'s' * (len(steps) > 1)} {named}, and "
                f"went without {lost} there. It goes on watching."
            )
            self._emit("memory", message, steps[0], unwatched=self._has_lost_a_step)

    def step_ends(self) -> None:
        if self.stopped:
            self.stopped.intersection_update(self._failed)

    def _emit(self, part: str, message: str, step: int, *, unwatched: bool) -> None:
        self._log.emit("gap", part=part, message=message, step=step, unwatched=unwatched or None)
        say(message)

    def is_running(self, part: str) -> bool:
        return part not in self.stopped

    def has(self, part: str) -> bool:
        return part in self._reported

    def is_off(self, part: str) -> bool:
        return part in self._failed

    def attempt(
        self, part: str, work: Callable[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R | None:
        """Does the work, unless its part has failed before. An error turns the part off."""
        if part in self.stopped:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.handle(part, error)
            return None

    def handle(self, part: str, error: Exception) -> None:
        """Turns off or suspends the part that has raised. Call it while handling the error."""
        if error is self.scripts_own_error:
            raise error
        if is_out_of_memory(error):
            self.ran_out_of_memory(part)
            return
        rest = f"No step is watched from step {self.step()} on, but training goes on."
        rest = rest if part in (STEPS, EVERYTHING) else "Training goes on."
        where = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{describe(error)} at {os.path.basename(where.filename)}:{where.lineno}"
        self.turn_off(part, f"The probe turned off {part} after {cause}. {rest}")
        if os.environ.get("ULPSCOPE_DEBUG", "0") not in ("", "0"):
            say(traceback.format_exc())


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises an out-of-memory error. On the CPU, torch raises a plain RuntimeError."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)


def describe(error: BaseException) -> str:
    # Redact before shortening, since a secret that is cut in half is no longer recognised.
    first_line = redact(str(error).partition("\n")[0][:4000])
    if len(first_line) > 300:
        first_line = f"{first_line[:297]}..."
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
