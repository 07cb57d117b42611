"""What the script has loaded since its last update, and whether that keeps to the dtype policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ..diagnose import kinds
from ..diagnose.findings import Explanation, Finding
from ..incidents import counters
from ..observe.measure import dtype_name
from ..observe.source import Stack, script_stack
from .fingerprint import fingerprints
from .named import other_parameters, parameter_of
from .verification import some_of


class Loads:
    def __init__(self) -> None:
        self.stack: Stack = ()  # of the load that mattered most
        self.has_optimizer_state = False
        self.has_file = False
        self.stated_step: int | None = None
        # Each by parameter.
        self.arrived = WeakIdKeyDictionary()  # its fingerprint just after the load
        self.dtypes = WeakIdKeyDictionary()  # that it was loaded from
        self.missing = WeakIdKeyDictionary()  # a load of its module passed it over

    def file_loaded(self, content: Mapping[Any, Any]) -> None:
        self.has_file = True
        if (step := counters.stated_step(content, None)[0]) is not None:
            self.stated_step = step

    def optimizer_loaded(self) -> None:
        self.has_optimizer_state = True
        self.stack = self.stack or script_stack()

    def weights_loaded(
        self, module: Module, state: Mapping[str, Any], missing: list[str], *, measure: bool
    ) -> None:
        absent, supplied = set(missing), {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if name in absent:
                self.missing[parameter] = True
            elif parameter.requires_grad and not is_lazy(parameter):
                supplied[id(parameter)] = parameter
                self.arrived[parameter] = None
                if isinstance(given := state.get(name), Tensor):
                    self.dtypes[parameter] = given.dtype
        if supplied:
            self.stack = script_stack()
        for key, value in fingerprints(supplied if measure else {}).items():
            self.arrived[supplied[key]] = value

    def against_policy(self, policy: str, weights: dict[str, Tensor], step: int) -> Finding | None:
        """Step 0 is exempt, because a run may start from weights published in any dtype."""
        loaded: dict[str, torch.dtype] = {
            name: self.dtypes[weight] for name, weight in weights.items() if weight in self.dtypes
        }
        names = [name for name, dtype in loaded.items() if dtype_name(dtype) != policy]
        saved_at = step or self.stated_step
        if not names or (saved_at == 0 and not self.has_optimizer_state):
            return None
        found = " and ".join(dict.fromkeys(dtype_name(loaded[name]) for name in names))
        is_known = bool(saved_at) or self.has_optimizer_state
        when = "Past step 0" if is_known else "Unless this checkpoint is from step 0"
        message = f"{when}, the weights must be {policy}, but {some_of(names)} came as {found}."
        explanation = Explanation(
            kinds.DTYPE_POLICY, message, None, None if is_known else "warning"
        )
        finding = Finding(explanation, "checkpoint", step, self.stack, parameter_of(names[0]))
        finding.also_concerns = other_parameters(names)
        return finding
