"""Tests the probe on a GPU, most important first, and stops by itself within ten minutes.

It installs nothing and needs neither Node nor a network: only a Python with torch, transformers,
accelerate and pytest. For a machine that lacks websockets or torchao, run this with --pack on one
that has them, and take .tools/cuda along with the working tree.

The exit code is 0 if everything passed, 1 if anything failed, and 2 if something was not reached.
"""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON = HERE.parents[1]
ROOT = PYTHON.parent
PACKED, PACKAGES = ROOT / ".tools" / "cuda", ("websockets", "torchao")
RESULTS = ROOT / "test-results"
FAILED = "cuda-failed"  # the folders of the tests that failed
LARGEST_KEPT = 2 << 20  # bytes. Larger files there are checkpoints.
SECONDS = 570
MOST_NAMED = 5


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # of the time. What a stage leaves goes to the next.
    arguments: tuple[str, ...]  # for pytest, unless it is a benchmark
    needs: tuple[str, ...] = ()
    is_benchmark: bool = False
    needs_gpu: bool = False


def tests(name, share, *files, matching=None, **options):
    arguments = [it if it.startswith("-") else f"tests/{it}" for it in files]
    return Stage(name, share, (*arguments, *(["-k", matching] if matching else [])), **options)


def benchmark(name, share, model, steps, **options):
    flags = f"--model {model} --steps {steps} --other-steps 0 --no-control".split()
    return Stage(name, share, tuple(flags), ("transformers",), is_benchmark=True, **options)


OWN = "cuda/test_cuda.py"
FIRST = ("test_cases.py", "test_harmless.py", "test_no_trace.py", "test_cuda_graphs.py")
# These read their records with the command line, and have nothing to do with the device.
WITH_NODE = [
    f"test_{it}.py"
    for it in (
        "exec",
        "incidents",
        "notify",
        "run_folders",
        "secrets",
        "signals",
        "step_numbers",
        "thinning",
    )
]
STAGES = [
    tests("cases", 70, "test_cases.py", matching="not bit_for_bit"),
    tests("harmlessness", 80, *FIRST[:3], matching="bit_for_bit or not test_cases.py"),
    benchmark("overhead", 50, "reference", 300),
    tests("NCCL", 30, OWN, matching="NCCL"),
    tests("inductor", 80, OWN, "full/test_compiler_mismatch.py", matching="inductor"),
    tests("CUDA graphs", 25, "test_cuda_graphs.py"),
    tests("Triton", 30, OWN, matching="triton", needs=("triton",)),
    tests("streams and syncs", 25, OWN, matching="stream or syncs", needs_gpu=True),
    tests("memory", 40, "cuda/test_cuda_memory.py"),
    tests("TF32", 20, OWN, matching="tf32", needs_gpu=True),
    tests("Trainer", 40, OWN, matching="Trainer", needs=("accelerate",), needs_gpu=True),
    tests("fp8", 25, OWN, matching="fp8", needs=("torchao",), needs_gpu=True),
    benchmark("overhead at 1B", 80, "1b", 40, needs_gpu=True),
    tests(
        "the other tests",
        35,
        ".",
        *(f"--ignore=tests/{it}" for it in ("full", "cuda", *FIRST, *WITH_NODE)),
        needs_gpu=True,
    ),
]


@dataclass
class Outcome:
    stage: str
    seconds: float = 0.0
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)
    why: str = ""  # something was not reached
    figures: str = ""

    def describe(self):
        counts = {"passed": self.passed, "FAILED": self.failed, "not reached": self.not_reached}
        summary = ", ".join(f"{len(names)} {word}" for word, names in counts.items() if names)
        lines = [f"{self.stage:<18}{self.seconds:4.0f} s  {summary}{self.why and f': {self.why}'}"]
        for word in ("FAILED", "not reached"):
            names = [it for it in counts[word] if it != self.stage]
            lines += [f"    {word}: {name}" for name in names[:MOST_NAMED]]
            lines += [f"    and {len(names) - MOST_NAMED} more"] * (len(names) > MOST_NAMED)
        return "\n".join([*lines, *(f"    {it}" for it in self.figures.splitlines())])


class Run:
    def __init__(self, device, folder, log, workers, clock=time.monotonic):
        self._device, self._folder, self._log = device, folder, log
        self._workers, self._clock = workers, clock

    def stages(self, stages, seconds):
        """Yields each stage's outcome. One that hangs loses only its own share of the time."""
        deadline, total = self._clock(), sum(stage.share for stage in stages)
        for stage in stages:
            deadline += seconds * stage.share / total
            started = self._clock()
            if why := self._obstacle(stage) or ("out of time" if started >= deadline else ""):
                yield Outcome(stage.name, not_reached=[stage.name], why=why)
                continue
            outcome = (self._benchmark if stage.is_benchmark else self._tests)(stage, deadline)
            outcome.seconds = self._clock() - started
            yield outcome

    def _obstacle(self, stage):
        if stage.needs_gpu and self._device != "cuda":
            return "it needs a GPU"
        missing = [name for name in stage.needs if not importlib.util.find_spec(name)]
        return f"it needs {' and '.join(missing)}" if missing else ""

    def _tests(self, stage, deadline):
        progress = self._folder / f"{stage.name}.jsonl"
        progress.touch()
        (self._folder / FAILED).mkdir(exist_ok=True)
        command = ["-m", "pytest", "-q", "-p", "progress", "-p", "no:cacheprovider"]
        command += [
            "--continue-on-collection-errors",
            "--tb=short",
            "--no-summary",
            f"--progress={progress}",
            f"--basetemp={self._folder / FAILED / stage.name}",
            "--override-ini=tmp_path_retention_policy=failed",
        ]
        command += [f"-n{self._workers}"] * (self._workers > 1)
        code = self._python([*command, *stage.arguments], deadline, self._log)
        events = [json.loads(line) for line in progress.read_text().split("\n")[:-1]]
        ended = {it["test"]: it["has_passed"] for it in events if "test" in it}
        listed = dict.fromkeys(name for it in events for name in it.get("collected", ()))
        for event in (it for it in events if it.get("report")):
            print(f"\n{event['test']}\n{event['report']}", file=self._log, flush=True)
        outcome = Outcome(stage.name)
        outcome.passed = [name for name, has_passed in ended.items() if has_passed]
        outcome.failed = [name for name, has_passed in ended.items() if not has_passed]
        outcome.not_reached = [name for name in listed if name not in ended]
        if code is None and (outcome.not_reached or not listed):
            outcome.not_reached, outcome.why = outcome.not_reached or [stage.name], "out of time"
        elif code and not outcome.failed:  # pytest itself failed, or found no test
            outcome.failed, outcome.why = [stage.name], f"pytest ended with code {code}"
        return outcome

    def _benchmark(self, stage, deadline):
        command = [str(ROOT / "bench" / "probe.py"), "--device", self._device, *stage.arguments]
        with tempfile.TemporaryFile("w+", dir=self._folder) as output:
            code = self._python(command, deadline, output)
            output.seek(0)
            outcome = Outcome(stage.name, figures=output.read().strip())
        if code is None:
            outcome.not_reached, outcome.why = [stage.name], "out of time"
        else:
            (outcome.failed if code else outcome.passed).append(stage.name)
        return outcome

    def _python(self, arguments, deadline, output):
        """Returns the exit code, or None if the time ran out. It ends all that it has started."""
        paths = [PYTHON, HERE, *filter(None, [os.environ.get("PYTHONPATH")])]
        paths += [it for it in sys.path if Path(it).parent == PACKED]
        environment = os.environ | {
            "ULPSCOPE_TEST_DEVICE": self._device,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self._folder),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            # Each of the many trainers would otherwise start a pool of compiler processes.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=PYTHON,
            env=environment,
            stdout=output,
            stderr=self._log,
            start_new_session=True,
        )
        try:
            while process.poll() is None and self._clock() < deadline:
                time.sleep(0.05)
            return process.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def exit_code(outcomes):
    if any(it.failed for it in outcomes):
        return 1
    return 2 if any(it.not_reached for it in outcomes) else 0


def archive(folder, target):
    """Keeps the scripts, output and records of failed tests, as the machine may not last."""
    with tarfile.open(target, "w:gz") as file:
        file.add(folder, folder.name, filter=lambda it: it if it.size <= LARGEST_KEPT else None)


def pack(target=PACKED):
    """Copies the pure-Python parts of the packages that a GPU machine often lacks."""
    left_out = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    # The build's own websockets runs on every Python that the probe does. The latest does not.
    places = [*sorted(map(str, PACKED.parent.glob("websockets-*")), reverse=True), *sys.path]
    places = [it for it in places if Path(it).resolve().parent != target.resolve()]
    for name in PACKAGES:
        if (spec := importlib.machinery.PathFinder.find_spec(name, places)) is None:
            sys.exit(f"{sys.executable} has no {name} to pack. Run `npm run setup` first.")
        source = Path(spec.origin).parent
        shutil.rmtree(target / name, ignore_errors=True)
        for folder in (source, *source.parent.glob(f"{name}-*.dist-info")):
            shutil.copytree(folder, target / name / folder.name, ignore=left_out)
    size = sum(it.stat().st_size for it in target.rglob("*") if it.is_file())
    print(f"Packed {' and '.join(PACKAGES)} into {target}: {size / 2**20:.1f} MiB.")


def describe_machine(device):
    """Ends the run, with the way out, if it cannot begin."""
    sys.path += [str(PACKED / it) for it in PACKAGES if not importlib.util.find_spec(it)]
    if not importlib.util.find_spec("websockets"):
        sys.exit("websockets is missing. Run this with --pack elsewhere, and bring .tools/cuda.")
    if missing := [it for it in ("torch", "pytest") if not importlib.util.find_spec(it)]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}. Use a Python that has them.")
    name = "torch.cuda.get_device_name()" if device == "cuda" else "'a CPU'"
    code = f"import torch; print('torch', torch.__version__, 'on', {name})"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2]
        sys.exit(f"torch finds no GPU ({reason}). --device cpu runs the stages that need none.")
    return asked.stdout.strip()


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    names = [stage.name for stage in STAGES]
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of: {', '.join(names)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder for the log")
    parser.add_argument("--pack", action="store_true", help="only fills .tools/cuda")
    args = parser.parse_args()
    if unknown := [it for it in args.stages if it not in names]:
        parser.error(f"There is no stage {unknown[0]!r}. Choose from: {', '.join(names)}.")
    if args.pack:
        return pack()
    machine = describe_machine(args.device)
    print(machine, flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))  # so that the stage's processes end too
    stages = [it for it in STAGES if it.name in (args.stages or names)]
    workers = min((os.cpu_count() or 1) * 3 // 4, 12) if importlib.util.find_spec("xdist") else 1
    args.results.mkdir(parents=True, exist_ok=True)
    outcomes = []
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        (args.results / "cuda.log").open("w") as log,
    ):
        run = Run(args.device, Path(folder), log, workers)
        for outcome in run.stages(stages, args.seconds - (time.monotonic() - started)):
            print(outcome.describe(), flush=True)
            outcomes.append(outcome)
            report = {"machine": machine, "stages": list(map(asdict, outcomes))}
            (args.results / "cuda.json").write_text(json.dumps(report, indent=1))
        if any(it.failed for it in outcomes) and (failed := Path(folder) / FAILED).exists():
            archive(failed, args.results / f"{FAILED}.tar.gz")
    print(f"{args.results} has each test's outcome in cuda.json, and the failures in cuda.log.")
    return exit_code(outcomes)


if __name__ == "__main__":
    sys.exit(main())
