"""The installed libraries have each private name that the probe uses, and none goes unlisted.

full/test_missing_names.py takes each away in turn.
"""

import ast
import logging
import multiprocessing
import pkgutil
import runpy
import warnings

import torch
import torch.distributed._functional_collectives

from renamed import PROBE, declared_names
from ulpscope.core.torch_internals import FEATURES

# What the probe does without these is decided where they are used.
OWNERS = {
    "_args": multiprocessing.Process,
    "_bootstrap": multiprocessing.Process,
    "_identity": multiprocessing.Process,
    "_target": multiprocessing.Process,
    "_linear_pointwise": lambda: torch.ops.mkldnn,
    "_log": lambda: logging.Logger,
    "_find_builtin": lambda: torch.jit._builtins,
    "_register_builtin": lambda: torch.jit._builtins,
    "_run_module_as_main": lambda: runpy,
    "_showwarnmsg": lambda: warnings,
    "_update_default_pg": lambda: torch.distributed.distributed_c10d,
    "_C": lambda: torch,
    "_c10d_functional": lambda: torch.ops,
    "_distributed_c10d": lambda: torch._C,
    "_create_work_from_future": lambda: torch._C._distributed_c10d,
    "_resolve_process_group": lambda: torch.distributed.distributed_c10d,
    "_forward_hooks": torch.nn.Module,
    "_TorchDynamoContext": lambda: pkgutil.resolve_name("torch._dynamo.eval_frame"),
    "_torchdynamo_orig_callable": lambda: torch.compile(lambda: None, backend="eager"),
}
# Tests that run these libraries fail without them.
OF_OTHER_LIBRARIES = {
    *("_take_model_step", "_global_grad_norm", "_ForwardRedirection", "_hf_hook"),
    "_BaseDataParallel",
}
ONLY_RECOGNISED = {"_wrap_tensor_autograd"}  # Older releases lack it, and so never call it.
DOCUMENTED = {"_getframe", "_current_frames", "_local", "_replace", "_exit"}
# They have tests of their own, or only list what a replay allows.
ELSEWHERE = (
    *("ranks", "incidents", "link", "session.py", "native.py", "monarch.py", "torchft.py"),
    *("startup", "collective_count.py"),
    *("dcp.py", "ddp.py", "fsdp_weights.py", "torch_distributed.py"),
)


def private_names(source):
    tree = ast.parse(source)
    used, own = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
                own.add(name)
            case ast.AnnAssign(target=ast.Name(id=name)):
                own.add(name)
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.alias(name=name):
                used.add(name)
            case ast.ImportFrom(module=str(module), level=0):
                used.update(module.split("."))
    return {n for n in used - own if n.isidentifier() and n[0] == "_" and n[1:2].isalpha()}


def test_torch_has_them_all():
    assert [name for feature in FEATURES for name in feature.missing] == []
    assert [name for name, owner in OWNERS.items() if not hasattr(owner(), name)] == []


def test_each_is_listed():
    listed = {*declared_names(), *OWNERS, *OF_OTHER_LIBRARIES, *ONLY_RECOGNISED, *DOCUMENTED}
    unlisted = {
        f"{file.name}: {name}"
        for file in PROBE.rglob("*.py")
        if set(file.relative_to(PROBE).parts).isdisjoint(ELSEWHERE)
        for name in private_names(file.read_text(encoding="utf-8")) - listed
    }
    assert unlisted == set(), "Declare it in torch_internals.py."
