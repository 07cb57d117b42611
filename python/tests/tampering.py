"""Functions that a script calls to put the probe into a state that it would not soon reach.

This is the one test file that changes the probe's private names, and it fails if one is gone.
"""

import ctypes
import itertools
import signal
import sys
import threading
import time
import weakref
from unittest import mock

from ulpscope.core import clock
from ulpscope.session import Session


def replace(module, path, value):
    """Sets an attribute of a module of the probe, or of a class in it. Returns the old value."""
    __import__(f"ulpscope.{module}")
    *owners, name = path.split(".")
    owner = sys.modules[f"ulpscope.{module}"]
    for attribute in owners:
        owner = getattr(owner, attribute)
    before = getattr(owner, name)
    setattr(owner, name, value)
    return before


def _trust_this_file():
    """A replay would undo what the script's own code appends to a list."""
    from ulpscope.replay import trust

    replace("replay.trust", "_TRUSTED", (*trust._TRUSTED, __file__))


def break_function(path):
    mock.patch(f"ulpscope.{path}", side_effect=RuntimeError("broken")).start()


def use_counting_clock(seconds_per_reading=50e-6):
    """Makes the time budgets run out at the same point on every machine."""
    readings = itertools.count()
    clock.timer = lambda: next(readings) * seconds_per_reading


def slow_down_replays(seconds):
    """Returns a list that gains an item with each traced replay."""
    replays, timer = [], clock.timer
    clock.timer = lambda: timer() + seconds * len(replays)

    def slow_trace(*args):
        replays.append(None)
        return trace(*args)

    trace = replace("replay.replay", "Replayer.trace", slow_trace)
    return replays


def slow_down(module, path, seconds):
    """Makes a function of the probe sleep first, for as long as `seconds()` says."""

    def slow(*args):
        time.sleep(seconds())
        return original(*args)

    original = replace(module, path, slow)


def slow_down_measuring(seconds):
    slow_down("observe.vitals", "gradients_of", seconds)


def slow_down_the_device(seconds):
    slow_down("observe.vitals", "unseen_on", seconds)


def use_up_time_budgets():
    replace("core.budget", "TimeBudget.has_room", False)


def run_out_of_memory(when):
    def take_vitals(*args):
        return sys.modules["torch"].empty(1 << 50) if when() else original(*args)

    original = replace("step.steps", "take_vitals", take_vitals)


def capture_cuda_graph(when):
    for module in ("step.guard", "observe.operations"):
        replace(module, "is_capturing_graph", when)


def compile_at_most(lines):
    replace("replay.mismatch", "_MAX_LINES", lines)


def read_layers_as_on_a_gpu():
    from ulpscope.observe.measure import Reading

    replace("observe.audit", "_Layer.read", lambda it, t: Reading(t, thorough=it.is_counted))


def join_no_replay():
    """Keeps this rank out of every joint replay, without telling the others."""
    from ulpscope.isolation.barrier import Refused

    def stay_out(_):
        raise Refused("this rank stays out")

    replace("ranks.joint_replays", "JointReplays._join", stay_out)
    replace("ranks.joint_replays", "JointReplays._is_called", lambda _: False)


def join_no_meeting():
    """Keeps this rank from waiting for the others on any healthy step, without telling them."""
    replace("ranks.meetings", "RankMeetings._meet", lambda *_: False)


def audit_jointly_at_most(ranks):
    replace("metrics.compiled", "MAX_RANKS", ranks)


def slow_down_the_link(seconds_per_block):
    """Gives the probe a clock on which only fetches take time, and the returned function's calls.

    That function takes seconds, and returns those of all fetches so far.
    """
    spent = {"fetching": 0.0, "else": 0.0}
    clock.timer = lambda: sum(spent.values())

    def slow_fetch(*args):
        spent["fetching"] += seconds_per_block
        fetch(*args)

    def let_pass(seconds):
        spent["else"] += seconds
        return spent["fetching"]

    fetch = replace("ranks.joint_replays", "JointReplays.fetch", slow_fetch)
    _trust_this_file()
    return let_pass


def profile_in_parts(elements):
    replace("precision.trials", "_LEAST_PART", elements)
    replace("precision.trials", "_BYTES_PER_ELEMENT", 1 << 62)


def let_profiles_take(seconds):
    later = mock.Mock(monotonic=lambda: time.monotonic() + seconds)
    replace("precision.meeting", "time", later)


def freeze_in_a_joint_replay(seconds):
    """Makes this rank stop answering, as it is about to send its first shards."""
    copy = replace(
        "ranks.joint_replays",
        "JointReplays._copy_shards",
        lambda *args: time.sleep(seconds) or copy(*args),
    )


def spill_every_activation():
    """Returns a list that gains an item with each one that is read back."""
    loaded = []

    def make_room(limit, device, size):
        limit._spill(device, 1 << 60)

    def read(*args):
        loaded.append(None)
        reading(*args)

    replace("replay.memory_limit", "MemoryLimit.make_room", make_room)
    reading = replace("replay.spill", "SpillFile.read", read)
    _trust_this_file()
    return loaded


def hear_of_no_revisit():
    replace("ranks.revisits", "Revisits.poll", lambda _: None)


def compare_remade_activations():
    """Returns a list that says of each recomputed activation whether it has its first bytes."""
    first, same = weakref.WeakKeyDictionary(), []

    def drop(limit, saved):
        with unseen():
            first[saved] = saved.data.tolist()
        dropping(limit, saved)

    def refill(limit, saved, data):
        with unseen():
            same.append(first[saved] == data.tolist())
        refilling(limit, saved, data)

    from ulpscope.observe.measure import unseen

    dropping = replace("replay.memory_limit", "MemoryLimit.drop", drop)
    refilling = replace("replay.memory_limit", "MemoryLimit.refill", refill)
    _trust_this_file()
    return same


class _MallocTotals(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def _mallinfo():
    function = ctypes.CDLL(None).mallinfo2
    function.restype = _MallocTotals
    return function


def watch_heap_size():
    """Returns a list that gains the size of malloc's heap before each operation of a profile."""
    sizes, mallinfo = [], _mallinfo()

    def make_room(*args):
        sizes.append(mallinfo().values[0])
        making_room(*args)

    making_room = replace("precision.store", "Store.make_room", make_room)
    return sizes


def watch_allocated_bytes():
    """Returns a list that gains malloc's total before each operation of a replay."""
    totals, mallinfo = [], _mallinfo()

    def before(*args):
        values = mallinfo().values
        totals.append(values[4] + values[7])  # in mappings of their own, and in the heap
        checking(*args)

    checking = replace("replay.memory_limit", "MemoryLimit.before", before)
    _trust_this_file()
    return totals


def slow_down_joint_replays(seconds):
    """Returns a list that gains an item with each replay in which the ranks have met."""
    made = []

    def slow_finish(replays, job):
        if replays.is_open:
            made.append(None)
            replays.running_at -= seconds
        return finish(replays, job)

    finish = replace("ranks.joint_replays", "JointReplays.finish", slow_finish)
    return made


def compare_replicas_rarely(longest_stride):
    replace("ranks.replicas", "_SECONDS_PER_EXCHANGE", 1.0)
    replace("ranks.replicas", "_MAX_STRIDE", longest_stride)


def stop_as_in_a_large_job():
    replace("ranks.group_stops", "_MAX_RANKS_FOR_STEP_BARRIER", 0)


def record_as_in_a_large_job():
    replace("link.pacing", "Stride._SHARE_IN_FULL", 0)
    record().quota.stride = 16


def stop_at_every_update():
    coordinator = Session._shared._debugger.coordinator
    agree = coordinator.before_update
    coordinator.before_update = lambda _: agree("now")


def signal_inside_the_probe(number):
    replace("incidents.progress", "Progress.update_begins", lambda *_: signal.raise_signal(number))


def on_heartbeat(write):
    return replace("link.heartbeat", "_write_at", write)


def jam_the_log():
    replace("incidents.endings", "_EXIT_TIMEOUT_SECONDS", 0.1)
    Session._shared._log.lock.acquire()


def slow_down_the_folder():
    """Returns a list that says of each write whether the training thread made it."""
    writes = []

    def slowly(write, *args):
        writes.append(threading.current_thread() is threading.main_thread())
        time.sleep(0.005)
        return write(*args)

    write_at, append = on_heartbeat(lambda *args: slowly(write_at, *args)), record()._file.write
    methods = {"write": lambda _, data: slowly(append, data), "fileno": record()._file.fileno}
    record()._file = type("File", (), methods)()
    return writes


def record():
    return Session._shared._record


def wait_until_recorded(text):
    while text not in record()._path.read_text() or record().is_behind:
        time.sleep(0.05)
