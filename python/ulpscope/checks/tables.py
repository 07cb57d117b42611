"""A table of positions, or of angles from them, that was rounded before the step began.

It is recognised by its rows, which repeat exactly where a 16-bit float skips integers.
"""

import functools

import torch
from torch import Tensor

from ..core.findings import Explanation
from ..core.frames import Stack, place_of
from ..observe.measure import Reading, dtype_name, values_of
from ..observe.operations import CASTS
from ..replay.provenance import ByStorage
from ..step.step import Step
from .check import Check, FunctionCall
from .integers import INTEGER_COLLISION

# The fewest positions of which a tenth collide.
_MIN_POSITIONS = {torch.bfloat16: 320, torch.float16: 2560}
_MAX_POSITIONS = 4096
_MAX_COLUMNS = 8


class RoundedTable(Check):
    # Not indexing: only the part of a table that is used counts.
    in_forward = frozenset({*CASTS, "mul", "add", "sub", "outer", "einsum", "matmul", "baddbmm"})

    def step_begins(self, step: Step) -> None:
        self._stored: ByStorage[str] = ByStorage()
        self._seen: set[tuple[str, torch.Size]] = set()
        self._find_tables()

    def replay_begins(self) -> None:
        self._find_tables()

    def _find_tables(self) -> None:
        if self.context.findings.of_kind(INTEGER_COLLISION):
            return
        for _, model in self.context.models.items():
            for layer in model.modules():
                for name, table in (*layer._buffers.items(), *vars(layer).items()):
                    if type(table) is Tensor and table.is_floating_point():
                        self._stored[table] = name

    def operation(self, call: FunctionCall) -> None:
        for operand in call.args[:1] if call.name in CASTS else call.args:
            name = self._stored.get(operand) if type(operand) is Tensor else None
            if name and (name, operand.shape) not in self._seen:
                self._seen.add((name, operand.shape))
                self._measure(name, operand)

    def _measure(self, name: str, table: Tensor) -> None:
        length = max(table.shape, default=0)
        dtypes = [dtype for dtype, least in _MIN_POSITIONS.items() if length >= least]
        if not dtypes or (values := values_of(table)) is None:
            return
        rows = values.movedim(table.shape.index(length), 0)[:_MAX_POSITIONS].unsqueeze(-1)
        while rows.dim() > 2 and rows[0].numel() > _MAX_POSITIONS:
            rows = rows[:, 0]
        rows = rows.flatten(1)[:, :_MAX_COLUMNS]
        repeats = (rows[1:] == rows[:-1]).all(1)
        for dtype in dtypes:
            expected = torch.arange(len(rows), device=rows.device).to(dtype).diff() == 0
            report = functools.partial(
                self._report, name, self.context.here(), Reading(table), dtype, len(rows)
            )
            self.later([(repeats == expected).all(), repeats.count_nonzero()], report)

    def _report(
        self, name: str, stack: Stack, table: Reading, dtype: torch.dtype, rows: int, *found: float
    ) -> None:
        matches, repeats = found
        if matches and not self.context.findings.of_kind(INTEGER_COLLISION):
            message = (
                f"In {place_of(stack)}, the table {name} went through {dtype_name(dtype)} before "
                f"this step: its first {rows:,} positions collide into {rows - repeats:,.0f}."
            )
            fix = "Build the table in float32, and keep it out of model.to(dtype) and model.half()."
            self.report(Explanation(INTEGER_COLLISION, message, fix), "forward", stack, table=table)
