"""Something about a step's weights or gradients that is wrong in any dtype."""

from __future__ import annotations

from typing import NamedTuple

from ..core.findings import Explanation, Phase
from ..core.frames import Frame
from .tape import Place


class Lapse(NamedTuple):
    explanation: Explanation
    phase: Phase
    place: Place | None  # None for the optimizer's step
    subject: Frame | None = None
