"""Signals, exits and a slow folder do to a script what they would without the probe."""

import signal

import pytest

from attempts import gist, report_of

TRAINING = """
import faulthandler, os, signal, sys, threading, time
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
def fit(steps=2):
    for _ in range(steps):
        model(torch.ones(4)).square().sum().backward()
        opt.step()
        opt.zero_grad()
def watch():
    if WATCHED:
        import ulpscope
        ulpscope.watch(model, opt, dir="run")
    fit()
def terminate():
    signal.raise_signal(signal.SIGTERM)
"""

SCRIPTS = {
    "handlers from before and after the probe": """
signal.signal(signal.SIGUSR1, lambda *_: print("first"))
watch()
before = signal.signal(signal.SIGUSR1, lambda *args: print("second") or before(*args))
signal.raise_signal(signal.SIGUSR1)
signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
terminate()
print("survived", flush=True)
terminate()
""",
    "a trainer in a thread": """
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
def train():
    watch()
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except ValueError as error:
        print(error)
thread = threading.Thread(target=train)
thread.start()
thread.join()
terminate()
""",
    "asyncio": """
import asyncio
watch()
async def main():
    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
    terminate()
    await told.wait()
asyncio.run(main())
print("survived", flush=True)
terminate()
""",
    "its own stack dump on SIGTERM": """
faulthandler.register(signal.SIGTERM, open("dump", "w"), all_threads=False)
watch()
terminate()
print(open("dump").read().count("in terminate"))
""",
    "a handler that a child inherits": """
from signal import signal as set_handler
watch()
set_handler(signal.SIGTERM, lambda *_: os._exit(5))
print(os.waitstatus_to_exitcode(os.waitpid(os.fork() or terminate(), 0)[1]))
""",
    "its own crash dumps, in a child too": """
watch()
if not faulthandler.is_enabled():
    faulthandler.enable(open("dump", "w"), all_threads=False)
os.waitpid(os.fork() or os.abort(), 0)
print(open("dump").readline())
""",
    "a loader's workers that are ended": """
import multiprocessing, time
watch()
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
next(batches)
try:
    multiprocessing.active_children()[0].kill()
    while True:  # until torch's handler of SIGCHLD raises
        time.sleep(0.01)
except RuntimeError as error:
    print("DataLoader worker" in str(error))
""",
    "an alarm in the middle of a write": """
watch()
def give_up(*_):
    raise TimeoutError("too slow")
signal.signal(signal.SIGALRM, give_up)
def ring(*_):
    if threading.current_thread() is threading.main_thread() and rings.pop():
        signal.raise_signal(signal.SIGALRM)
rings = [False] * 99 + [True]
if WATCHED:
    import tampering; tampering.on_heartbeat(ring)
try:
    fit() if WATCHED else ring()
except TimeoutError as error:
    print(error)
""",
    "os._exit while the record is stuck": """
import pickle
watch()
print(pickle.loads(pickle.dumps(os._exit)) is os._exit, flush=True)
if WATCHED:
    import tampering; tampering.jam_the_log()
threading.Thread(target=os._exit, args=(9,)).start()
time.sleep(999)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_script_does_what_it_would_alone(start, name):
    alone, watched = (
        start(f"WATCHED = {is_watched}{TRAINING}{SCRIPTS[name]}", flags=None)
        for is_watched in (False, True)
    )
    assert alone.finish().stdout, alone.stderr
    assert (watched.finish().exit_code, watched.stdout) == (alone.exit_code, alone.stdout)
    assert watched.events("step")
    assert "turned off" not in watched.stderr


def test_without_what_windows_lacks_a_kill_is_still_placed(train):
    lacking = """
for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGBUS"):
    delattr(signal, name)
del os.pwrite, os.register_at_fork, faulthandler.register, faulthandler.unregister
watch()
signal.signal(signal.SIGTERM, signal.SIG_DFL)
terminate()
"""
    run = train(f"WATCHED = True{TRAINING}{lacking}", flags=None, exit_code=-signal.SIGTERM)
    assert [gist(it) for it in report_of(run.run_dir)["incidents"]] == [("killed", 0, 2, 0, False)]


def test_a_slow_folder_is_written_in_the_background(train):
    slow = """
watch()
import tampering
writes = tampering.slow_down_the_folder()
fit(300)
print(sum(writes))
tampering.wait_until_recorded("slow folder")
"""
    run = train(f"WATCHED = True{TRAINING}{slow}", flags=None)
    assert int(run.stdout) < 300  # of 1,500
    assert [event["step"] for event in run.events("step")] == list(range(302))
    assert [gap["part"] for gap in run.events("gap")] == ["slow folder"]
