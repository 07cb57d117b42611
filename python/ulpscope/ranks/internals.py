"""Checks for the private names of torch.distributed that the probe would silently miss.

Any other missing name raises an error, which turns off that part of the probe and is reported.
"""

import torch

from ..core.gaps import Gaps
from ..core.private_names import Feature

_COUNTS = Feature(
    "counting collectives", "A hang or a NaN may be blamed on a rank where it did not begin."
)
_TIMEOUTS = Feature(
    "reading timeouts", "A stop may last 8 minutes, even if a process group times out sooner."
)


def check_process_groups(gaps: Gaps) -> None:
    group = torch.distributed.ProcessGroup
    _COUNTS.expect(group, "_get_sequence_number_for_group")
    _TIMEOUTS.expect(group, "_get_backend", "_device_types")
    _TIMEOUTS.take("torch._C._distributed_c10d:Backend.Options._timeout")
    for feature in (_COUNTS, _TIMEOUTS):
        feature.take("torch.distributed.distributed_c10d:_world.pg_map")
        feature.check(gaps)
