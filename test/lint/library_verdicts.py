"""Says, for each config on stdin, whether the real library refuses it."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock


def start_deepspeed(config: dict[str, Any] | str) -> None:
    """Everything that `deepspeed.initialize` checks before it builds kernels."""
    import hjson
    import torch
    from deepspeed.runtime.config import DeepSpeedConfig
    from deepspeed.runtime.engine import DeepSpeedEngine

    if isinstance(config, str):
        config = hjson.loads(config)  # as DeepSpeedConfig reads a file
    engine = DeepSpeedEngine.__new__(DeepSpeedEngine)
    torch.nn.Module.__init__(engine)
    engine._config = DeepSpeedConfig({"train_batch_size": 1, **config})
    engine.client_optimizer = engine.client_lr_scheduler = None
    engine.pipeline_parallelism = False
    with mock.patch("deepspeed.runtime.engine.get_accelerator"):  # a device with every dtype
        engine._do_sanity_check()
    engine._do_optimizer_sanity_check(torch.optim.Adam([torch.zeros(1)]))

    offload = engine.zero_offload_optimizer()
    if offload and offload.device == "nvme" and engine.zero_optimization_stage() == 3:
        from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

        DeepSpeedZeroOptimizer_Stage3._configure_tensor_swapping(mock.Mock(), offload, None)


def start_accelerate(config: str) -> None:
    """`accelerate launch` up to the new process, and the plugins that this process builds."""
    from accelerate.commands import launch
    from accelerate.utils import DeepSpeedPlugin, TERecipeKwargs

    def trainer(command: list[str], env: dict[str, str]) -> mock.Mock:
        with mock.patch.dict(os.environ, env):
            if env.get("ACCELERATE_USE_DEEPSPEED"):
                DeepSpeedPlugin()
            if env["ACCELERATE_MIXED_PRECISION"] == "fp8":
                TERecipeKwargs()
        return mock.Mock(returncode=0)

    Path("ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    Path("config.yaml").write_text(config)
    args = launch.launch_command_parser().parse_args(["--config_file", "config.yaml", "train.py"])
    with (
        mock.patch("subprocess.Popen", trainer),
        mock.patch("torch.distributed.run.run", lambda _: trainer([], dict(os.environ))),
        mock.patch("accelerate.utils.launch.is_fp8_available", return_value=True),
        mock.patch("accelerate.utils.dataclasses.is_transformer_engine_available", lambda: True),
    ):
        launch.launch_command(args)


def refusal(start: Callable[[Any], None], config: Any) -> str | None:
    try:
        with mock.patch.dict(os.environ), mock.patch("deepspeed.comm.get_rank", return_value=0):
            start(config)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    start = {"deepspeed": start_deepspeed, "accelerate": start_accelerate}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        verdicts = [refusal(start, config) for config in json.load(sys.stdin)]
    print(json.dumps(verdicts))
