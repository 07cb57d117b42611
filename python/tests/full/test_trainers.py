"""Other people's trainers, at their current releases, through their usual launchers.

They run in .tools/trainers, which `npm run test:full` installs. The scripts are in trainers/.
"""

import json
import math
import os
import shlex
import shutil
import socket
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from commands import line_of, report, run
from editor import Editor
from ranks import records_of
from trainer import wait_for

SCRIPTS = Path(__file__).with_name("trainers")
PROJECT = Path(__file__).parents[3]
BIN = PROJECT / ".tools" / "trainers" / "bin"

TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port PORT"
ONE_RANK = "env RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=PORT python"
TITAN = "-m torchtitan.train --module titan_recipe --config recipe"
# Megatron would compile its fused activations, for a minute.
MEGATRON = f"env TORCHDYNAMO_DISABLE=1 {TORCHRUN} train_megatron.py"
TRL_SFT = """trl sft --model_name_or_path model --trust_remote_code --dataset_name data --use_peft
    --lora_r 4 --max_steps 4 --per_device_train_batch_size 2 --gradient_accumulation_steps 2
    --train_sampling_strategy sequential --learning_rate 1e-3 --max_grad_norm 0.05 --use_cpu
    --logging_steps 1 --logging_nan_inf_filter false --save_steps 4 --report_to none
    --output_dir output"""

# name: the command, the file with the faulty line, the rank at fault, and whether it counts from 1
TRAINERS = {
    "trl-sft-lora": (TRL_SFT, "common.py", 0, True),
    "trl-grpo": ("accelerate launch --cpu train_grpo.py", "train_grpo.py", 0, True),
    "diffusers": (
        "accelerate launch --cpu --mixed_precision bf16 train_diffusers.py",
        "common.py",
        0,
        False,
    ),
    "timm": (f"{TORCHRUN} train_timm.py", "common.py", 1, False),
    "torchtitan": (f"{TORCHRUN} {TITAN}", "common.py", 1, True),
    "megatron": (f"{MEGATRON} bfloat16 fused distributed", "common.py", 1, False),
    "deepspeed": (
        "deepspeed --num_gpus 1 --master_addr 127.0.0.1 --master_port PORT train_deepspeed.py",
        "common.py",
        0,
        True,
    ),
}


class Training:
    def __init__(self, folder, command, *, is_watched=True, fault="", flags=()):
        assert BIN.exists(), "npm run test:full installs the trainers"
        self.folder, self._fault = folder, fault
        shutil.copytree(SCRIPTS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        if command == TRL_SFT:
            self._run(["python", "tiny_llama.py"]).check_returncode()
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = str(server.getsockname()[1])
        words = shlex.split(command.replace(" PORT", f" {port}").replace("=PORT", f"={port}"))
        probe = ["python", "-m", "ulpscope", "--dir", "run", *flags, "--exec"] if is_watched else []
        self.done = self._run([*probe, *words])
        assert not (folder / "outside").exists(), (folder / "outside").read_text()

    def _run(self, words):
        return run(
            self.folder,
            words,
            PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
            PYTHONPATH=f"{PROJECT / 'python'}{os.pathsep}{self.folder}",
            FAULT=self._fault,
            HF_HOME=str(self.folder / "cache"),
            HF_HUB_OFFLINE="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            WANDB_MODE="disabled",
            DS_ACCELERATOR="cpu",
        )

    @property
    def log(self):
        """The trainer's own step number, loss and norm before clipping, for each step."""
        if state := next(self.folder.glob("output/*/trainer_state.json"), None):
            history = json.loads(state.read_text())["log_history"]
            return [(it["step"], it["loss"], it["grad_norm"]) for it in history if "loss" in it]
        lines = (self.folder / "log-0.jsonl").read_text().splitlines()
        return [tuple(json.loads(line).values()) for line in lines]

    @property
    def ranks(self):
        return [it.events("step") for it in records_of(self.folder / "run") if it.events("step")]

    def assert_quiet(self):
        assert self.done.returncode == 0, self.done.stderr
        said = [line for line in self.done.stderr.splitlines() if "[ulpscope]" in line]
        assert len(said) == 1, said
        told = report(self.folder, "run")
        assert (told["findings"], told["incidents"], told["watched"]) == ([], [], "all")

    def assert_matches_its_log(self, tolerance=1e-5):
        steps = list(zip(*self.ranks, strict=True))
        assert len(steps) == 4
        for ranks, (_, loss, norm) in zip(steps, self.log, strict=True):
            recorded = statistics.mean(it["loss"] for it in ranks if "loss" in it)
            assert recorded == pytest.approx(loss, rel=tolerance, abs=1e-6)
            for event in ranks:
                expected = None if math.isnan(norm) else pytest.approx(norm, rel=1e-5)
                assert event.get("unclippedGradNorm") == expected
                assert event.get("skipped", False) == math.isnan(norm)

    def assert_found(self, file, rank, marker="# origin"):
        (found,) = report(self.folder, "run")["findings"]
        line = line_of(marker, (SCRIPTS / file).read_text())
        place = (Path(found["file"]).name, found["line"], found["step"], found["rank"])
        assert place == (file, line, 2, rank), self.done.stderr
        return found


@pytest.mark.parametrize("name", TRAINERS)
def test_a_healthy_run_is_quiet_and_the_same_and_matches_the_log(tmp_path, name):
    watched = Training(tmp_path / "watched", TRAINERS[name][0])
    watched.assert_quiet()
    watched.assert_matches_its_log()
    assert watched.log == Training(tmp_path / "plain", TRAINERS[name][0], is_watched=False).log


@pytest.mark.parametrize("name", TRAINERS)
def test_a_planted_fault_gets_its_line(tmp_path, name):
    command, file, rank, counts_from_one = TRAINERS[name]
    training = Training(tmp_path / "watched", command, fault="1")
    found = training.assert_found(file, rank)
    assert found.get("trainerStep") == (3 if counts_from_one else None)
    assert ("own count, this is step 3." in training.done.stderr) == counts_from_one
    assert training.log[1][0] == 1 + counts_from_one


# name: the command, the rank at fault, and the block
SPLIT = {
    "torchtitan-fsdp2-tensor": (
        f"env TENSOR_PARALLEL=2 {TORCHRUN.replace('node 2', 'node 4')} {TITAN}",
        3,
        "layers.",
    ),
    "megatron-tensor": (f"{MEGATRON} bfloat16 fused tensor recomputed", 1, "decoder.layers.1."),
}


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", SPLIT)
def test_a_fault_in_one_ranks_part_of_a_block_gets_its_line(tmp_path, name, phase):
    command, rank, block = SPLIT[name]
    training = Training(tmp_path / "watched", command, fault=phase)
    found = training.assert_found("common.py", rank, f"# in {phase}")
    assert found["phase"] == phase
    assert found["module"].startswith(block)


# name: the command for several ranks, and for the whole model in one process
PROFILED = {
    "megatron": (
        f"{MEGATRON} bfloat16 fused tensor recomputed",
        f"TORCHDYNAMO_DISABLE=1 {ONE_RANK} train_megatron.py bfloat16",
    ),
    "torchtitan": (SPLIT["torchtitan-fsdp2-tensor"][0], f"{ONE_RANK} {TITAN}"),
}


@pytest.mark.parametrize("fault", ["silent", ""])
@pytest.mark.parametrize("name", PROFILED)
def test_a_split_models_profile_is_that_of_the_whole(tmp_path, name, fault):
    command, whole = f"env COMPARED=1 {PROFILED[name][0]}", PROFILED[name][1]
    watched = Training(tmp_path / "watched", command, fault=fault, flags=["--profile-at", "0"])
    profiles = [it for run in records_of(watched.folder / "run") for it in run.events("profile")]
    assert len(profiles) == 1, watched.done.stderr
    lines = profiles[0].get("remedy", {}).get("lines", [])
    planted = "common.py", line_of("# cancels", (SCRIPTS / "common.py").read_text())
    assert [(Path(it["file"]).name, it["line"]) for it in lines] == ([planted] if fault else [])

    alone = Training(
        tmp_path / "whole", f"env COMPARED=measured {whole}", is_watched=False, fault=fault
    )
    error = json.loads((alone.folder / "error.json").read_text())
    assert profiles[0]["error"] == pytest.approx(error, rel=0.15)

    plain = Training(tmp_path / "plain", command, is_watched=False, fault=fault)
    assert watched.log == plain.log
    assert len(plain.log) == 4


def test_torchtitans_compiled_regions_are_audited_and_the_run_is_the_same(tmp_path):
    command = f"env COMPILER=aot_eager {TORCHRUN} {TITAN}"
    watched = Training(tmp_path / "watched", command)
    watched.assert_quiet()
    first = next(it for run in records_of(watched.folder / "run") for it in run.events("layers"))
    (rope,) = [it for it in first["layers"] if it["module"] == "layers.0.attention.rope"]
    assert rope["compute"] == "complex64"  # Only a replay sees the operations inside.
    assert watched.log == Training(tmp_path / "plain", command, is_watched=False).log


def test_torchtitan_on_one_device(tmp_path):
    Training(tmp_path / "watched", f"{ONE_RANK} {TITAN}", fault="1").assert_found("common.py", 0)


def test_megatrons_replays_on_skipped_steps_change_nothing(tmp_path):
    """In float16 the first steps overflow, and each is replayed to see whether that is routine."""
    command = f"env TORCHDYNAMO_DISABLE=1 {ONE_RANK} train_megatron.py float16 fused per-token"
    watched = Training(tmp_path / "watched", command)
    watched.assert_quiet()
    watched.assert_matches_its_log()
    assert {it.get("skipped", False) for it in watched.ranks[0]} == {True, False}
    plain = Training(tmp_path / "plain", command, is_watched=False)
    assert watched.done.stdout == plain.done.stdout != ""


def test_megatrons_per_token_loss_matches_its_log_when_the_ranks_counts_differ(tmp_path):
    watched = Training(tmp_path / "watched", f"{MEGATRON} bfloat16 per-token uneven")
    watched.assert_quiet()
    watched.assert_matches_its_log()


def test_megatrons_first_pipeline_stage_has_no_loss(tmp_path):
    watched = Training(tmp_path / "watched", f"{MEGATRON} bfloat16 pipeline")
    watched.assert_quiet()
    watched.assert_matches_its_log()
    assert not any("loss" in event for event in watched.ranks[0])


def assert_parts_of_the_whole_product(editor, rank, whole):
    for name, (x, weight, gradient) in whole.items():
        if name.endswith("column"):
            weight, gradient = weight.chunk(2)[rank], gradient.chunk(2, -1)[rank]
        else:
            x, weight = x.chunk(2, -1)[rank], weight.chunk(2, -1)[rank]
        tensors, _ = editor.tensors("Parallel", name)
        got = [tensors[f"product.0.{role}"] for role in ("input", "weight", "gradient")]
        torch.testing.assert_close(got, [x.flatten(0, 1), weight, gradient.flatten(0, 1)])


def test_megatrons_parallel_layers_give_their_parts_of_the_unsharded_product(tmp_path):
    folder = tmp_path / "watched"

    def ranks():
        return [it for it in records_of(folder / "run") if it.start.get("worldSize") == 2]

    with ThreadPoolExecutor() as pool:
        command = f"env TORCHDYNAMO_DISABLE=1 {TORCHRUN} train_megatron_layers.py"
        training = pool.submit(Training, folder, command)
        try:
            wait_for(lambda: training.done() or len(ranks()) == 2)
            assert not training.done(), training.result().done.stderr
            editors = [Editor.attach(it, [{"on": "layer", "layer": "row"}]) for it in ranks()]
            (folder / "go").touch()
            for editor in editors:
                editor.next_event("stopped")
            whole = torch.load(folder / "whole.pt")
            assert_parts_of_the_whole_product(editors[1], 1, whole)  # from replays
            for editor in editors:
                editor.ask("setBreakpoints", breakpoints=[])
            editors[1].ask("continue")
            editors[0].next_event("step", step=2)
            assert_parts_of_the_whole_product(editors[0], 0, whole)  # from live steps
        finally:
            (folder / "go").touch()
            (folder / "end").touch()
    assert training.result().done.returncode == 0, training.result().done.stderr


def test_the_ranks_of_mpiexec_need_no_process_group(tmp_path):
    command = "mpiexec -localhost 127.0.0.1 -n 2 python train_alone.py"
    training = Training(tmp_path / "watched", command, fault="1")
    training.assert_found("common.py", 1)
    assert [len(steps) for steps in training.ranks] == [4, 4]
