"""Describes a spike, its cause and its outcome, and words its finding."""

from dataclasses import dataclass, field
from typing import Literal

from ..core.findings import Explanation, Finding
from ..core.frames import Frame, Stack
from ..core.kinds import LOSS_SPIKE
from ..core.log import Json
from .saves import Save, last_intact
from .series import Level

Cause = Literal["batch", "weights", "precision", "unknown"]


@dataclass(frozen=True)
class Jump:
    signal: Literal["loss", "gradient norm"]
    step: int
    value: float
    level: Level

    def share_of_rise(self, value: float) -> float:
        """Returns 0 for the usual value, and 1 for the spike's."""
        return (value - self.level.usual) / (self.value - self.level.usual)

    def describe(self) -> str:
        usual = f"from about {self.level.usual:.4g} on the steps before"
        return f"The {self.signal} jumped to {self.value:.4g}, {usual}."


@dataclass
class Diagnosis:
    cause: Cause
    sentences: list[str]
    fix: str
    stack: Stack = ()
    subject: Frame | None = None
    op: str | None = None
    details: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # further evidence
    # The cause lies outside the course of training, so even a loss that wanders is judged by it.
    is_direct: bool = False
    began: int | None = None  # the first step that it affected, if that is before the jump


@dataclass(eq=False)
class Spike:
    jump: Jump
    loss_level: Level | None
    diagnosis: Diagnosis
    stack: Stack
    calm_step: int  # the last whose loss was as usual
    loss_jump: Jump | None = None  # It may come some steps after the gradient norm's.
    peak: float = 0.0  # of the loss
    age: int = 0  # in updates
    # Its targets move, as in reinforcement learning, or it is too early to know that they do not.
    may_rise: bool = False
    is_followed_up: bool = False
    # What the steps after it showed of the weights. None if that could not be told.
    has_harmed_weights: bool | None = None
    aftermath: str = ""
    outcome: str = ""
    is_lasting: bool = False
    repeats: list[int] = field(default_factory=list)  # the steps of spikes that it stands for
    finding: Finding | None = None  # None while it is only counted on an earlier spike's

    def to_finding(self, saves: list[Save], *, is_first_rank: bool) -> Finding:
        jump, diagnosis, later = self.jump, self.diagnosis, self.loss_jump
        sentences, fix = [jump.describe()], diagnosis.fix or LOSS_SPIKE.fix
        if later and later is not jump:
            was = f"from about {later.level.usual:.4g}"
            sentences.append(f"On step {later.step} the loss rose to {later.value:.4g}, {was}.")
        sentences += [*diagnosis.sentences, self.aftermath, self.outcome]
        details: Json = {"cause": diagnosis.cause, **diagnosis.details}
        details["spikes"] = [jump.step, *self.repeats]
        if self.is_lasting:
            # The weights that met a bad batch were still good.
            safe = jump.step if diagnosis.cause == "batch" else self.calm_step
            save = last_intact(saves, min(safe, diagnosis.began or safe))
            if save:
                sentences.append(f"The last checkpoint before it is {save.describe()}.")
                fix, details["checkpoint"] = f"Resume from that checkpoint. {fix}", save.path
            elif is_first_rank:
                left = "is still there" if any(it.step <= safe for it in saves) else "was seen"
                sentences.append(f"No checkpoint from before it {left}.")
        message = " ".join(filter(None, sentences))
        return Finding(
            Explanation(LOSS_SPIKE, message, fix, "warning" if self.is_lasting else "info"),
            "forward" if later else "backward",
            jump.step,
            diagnosis.stack or self.stack,
            diagnosis.subject,
            diagnosis.op,
            consequences=list(filter(None, diagnosis.notes)),
            key=self,
            details=details,
            # Replicas share their weights, so they would all print the same.
            is_quiet=not (is_first_rank or diagnosis.cause in ("batch", "precision")),
        )
