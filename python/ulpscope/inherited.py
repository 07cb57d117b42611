"""Starts the probe in a process that has ULPSCOPE_WATCH set, and has just imported torch.

The hooks run from now on, so they see the model being built and a checkpoint being loaded. The
record, the socket and the threads start only if the process trains.
"""

import functools

from .environment import inherited_options, is_helper_of_a_rank
from .incidents.exit_status import ExitStatus
from .session import Session
from .workers import Workers


def start() -> None:
    if Workers.followed or Session.current() or is_helper_of_a_rank():
        return
    if options := inherited_options():
        workers = Workers(options, None, is_parent=False)
        workers.follow()  # first, so that the record is open when the hooks hear of a group
        session = Session.deferred(options, workers.wake)
        workers.defer(session)
        exits = functools.partial(session.script_exits, has_unwound=False)
        ExitStatus(exits, session.endings.script_ended).install()
