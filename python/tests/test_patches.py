"""Every function that the probe replaces pickles, scripts, compiles and exports as before."""

import json

import torch

# The second run has no probe, and takes the list from the first.
SURVEY = """
    import importlib, inspect, io, json, linecache, os, pickle, pkgutil, sys, warnings
    import safetensors.torch, torch.distributed.checkpoint
    warnings.simplefilter("ignore")
    if NAMES is None:
        from ulpscope.core.patching import PATCHES
        NAMES = sorted({
            f"{owner.__module__}:{owner.__qualname__}.{name}" if isinstance(owner, type)
            else f"{owner.__name__}:{name}" for owner, name in PATCHES
        })
    # Calls that really work. Any other function gets too many arguments, and must fail alike.
    CALLS = {
        "torch:save": "target(x, 'saved.pt')",
        "torch.autograd:backward": "target((x * w).sum())",
        "torch.nn.utils:clip_grad_norm_": "target([w], 1.0)",
        "torch.nn.utils:clip_grad_value_": "target([w], 1.0)",
        "torch.nn.modules.module:Module.to": "target(layer, torch.float32)",
        "torch.nn.modules.module:Module.half": "target(layer)",
        "torch.amp.grad_scaler:GradScaler.scale": "x = target(scaler, x)",
        "torch.optim.optimizer:Optimizer.zero_grad": "target(opt, False)",
        "torch.optim.optimizer:Optimizer.state_dict": "target(opt)",
    }

    def outcome(work):
        try:
            return str(work())
        except Exception:
            return "fails"

    def operations(graph):
        calls = (node.target for node in graph.nodes if node.op == "call_function")
        return [str(call).partition(" at 0x")[0] for call in calls]

    def survey(name):
        target, call = pkgutil.resolve_name(name), CALLS.get(name)
        found = {
            "pickles": pickle.loads(pickle.dumps(target)) is target,
            "needs the probe": b"ulpscope" in pickle.dumps(target),
            "signature": outcome(lambda: list(inspect.signature(target).parameters)),
            "doc": target.__doc__,
        }
        source = f"def use(x, w):\\n    {call or 'target(*[x] * 20)'}\\n    return x + w\\n"
        linecache.cache[name] = (0, None, source.splitlines(True), name)
        layer = nn.Linear(2, 2)
        scope = {"target": target, "torch": torch, "layer": layer, "__name__": "__main__"}
        scope.update(opt=torch.optim.SGD(layer.parameters()), scaler=torch.amp.GradScaler("cpu"))
        exec(compile(source, name, "exec"), scope)
        use, args = scope["use"], (torch.ones(2), torch.ones(2, requires_grad=True))
        args[1].grad = torch.ones(2)

        class Model(nn.Module):
            def forward(self, x, w):
                return use(x, w)

        def compiled(fullgraph):
            graphs = []
            torch.compiler.reset()
            backend = lambda module, _: graphs.append(operations(module.graph)) or module
            torch.compile(use, backend=backend, fullgraph=fullgraph)(*args)
            return graphs

        ways = (True, False) if call else (True,)
        found["script"] = outcome(lambda: torch.jit.script(use).code)
        found["compile"] = [outcome(lambda: compiled(whole)) for whole in ways]
        for strict in ways:
            export = lambda: torch.export.export(Model(), args, strict=strict)
            found[f"export, strict={strict}"] = outcome(lambda: operations(export().graph))
        return found

    print(json.dumps({name: survey(name) for name in NAMES}))
"""


def test_every_patch_is_invisible(train):
    watched = json.loads(train(f"    NAMES = None{SURVEY}").stdout)
    plain = json.loads(train(f"    NAMES = {list(watched)}{SURVEY}", None).stdout)
    assert watched == plain
    assert {"os:_exit", "torch:load", "safetensors.torch:save_file"} < watched.keys()
    assert all(found["pickles"] for found in watched.values())
    if hasattr(torch.jit, "script"):  # Later releases of torch have no TorchScript.
        assert "torch.save(" in watched["torch:save"]["script"]
    # Older releases of torch compile it only with a graph break.
    assert watched["torch.nn.utils:clip_grad_norm_"]["compile"][-1] != "fails"


def test_a_model_exports_and_traces_as_it_does_without_the_probe(train):
    script = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(8, 8)

            def forward(self, x):
                return self.layer(x).relu()

        model, x = Model(), torch.ones(2, 8)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for export in (
            lambda: torch.export.export(model, (x,), strict=True).graph,
            lambda: torch.export.export(model, (x,), strict=False).graph,
            lambda: torch.fx.symbolic_trace(model).code,
            lambda: hasattr(torch.jit, "script") and torch.jit.script(model).code,
            lambda: hasattr(torch.jit, "trace") and torch.jit.trace(model, x).code,
        ):
            model(x).sum().backward()
            opt.step()
            print(export())
    """
    watched = train(script)
    assert watched.stdout == train(script, None).stdout
    assert all("loss" in event for event in watched.events("step"))


def test_a_function_that_was_imported_before_watch_still_pickles_and_is_followed(train):
    script = """
        import concurrent.futures, ulpscope
        from torch import save as write
        model = nn.Linear(2, 2)
        ulpscope.watch(model, dir="run")
        write(model.state_dict(), "here.pt")
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(write, model.state_dict(), "elsewhere.pt").result()
            assert list(pool.submit(torch.load, "elsewhere.pt").result()) == ["weight", "bias"]
    """
    assert train(script, None).events("checkpoint")[0]["path"].endswith("here.pt")
