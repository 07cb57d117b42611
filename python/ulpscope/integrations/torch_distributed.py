"""Follows torch's default process group, and the `join()` context for uneven inputs."""

import os
import sys
from typing import Any

import torch

from ..core.gaps import STEPS
from ..core.patching import Call, argument, patch
from ..core.private_names import Feature
from ..ranks.groups import WorldGroup
from ..ranks.job import RANKS
from .integration import Integration

_JOINS = Feature("following join()", "Replicas are not compared after DDP's join().")


class TorchDistributed(Integration):
    part = RANKS
    waits_in = (os.path.join("torch", "distributed"),)

    def install(self) -> None:
        self._ranks = self.probe.ranks
        if torch.distributed.is_available():
            patch(torch.distributed.algorithms.join.Join, "__exit__", self._end_join)
            patch(torch.distributed.distributed_c10d, "destroy_process_group", self._destroy)
            # Both init_process_group and destroy_process_group call it, however they were imported.
            patch(torch.distributed.distributed_c10d, "_update_default_pg", self._set_group)
            if torch.distributed.is_initialized():
                self._ranks.join_world()

    def _destroy(self, original: Call, *args: Any, **kwargs: Any) -> None:
        failed = isinstance(sys.exc_info()[1], Exception)
        is_world = argument(args, kwargs, 0, "group") in (None, torch.distributed.group.WORLD)
        if self._ranks.spread and (failed or is_world):
            self.guard.run(STEPS, self.steps.script_leaves, failed=failed)
        original(*args, **kwargs)

    def _set_group(self, original: Call, group: Any) -> None:
        if isinstance(self._ranks.group, WorldGroup):
            self.guard.run_on_any_thread(RANKS, self._ranks.finish, sys.exc_info()[1] is not None)
        original(group)
        if group is not None:
            self.guard.run_on_any_thread(RANKS, self._ranks.join_world)

    def _end_join(self, original: Call, join: Any, *error: object) -> Any:
        _JOINS.expect(join, "_throw_on_early_termination", "_enable", "_process_group")
        if not _JOINS.check(self.context.gaps):
            self._ranks.replicas.differ_by_design = True
            return original(join, *error)
        # In these cases no rank goes on alone, so they have all made the same updates.
        if join._throw_on_early_termination or not join._enable:
            return original(join, *error)
        self.guard.run(RANKS, self._ranks.ran_out_of_data, join._process_group)
        result = original(join, *error)
        if error[0] is None:
            self.guard.run(RANKS, self._ranks.join_ended, join._process_group)
        return result
