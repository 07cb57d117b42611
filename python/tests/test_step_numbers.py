"""After a resume, steps are numbered on from the checkpoint. After any other load they are not."""

import shutil

import pytest

from attempts import Job, at, gist, loop

SGD = "opt = torch.optim.SGD(model.parameters(), lr=0.01)\n"
SKIPPING = 'scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)\n'
SKIPPING += "model[2].bias.data.fill_(20)  # so that the first steps overflow\n"

WEIGHTS_ONLY = """
def save(done):
    torch.save(model.state_dict(), "../draft.pt")
    shutil.copy("../draft.pt", "../latest.pt")
def load():
    if attempt:
        model.load_state_dict(torch.load("../latest.pt"))
    return 10 * attempt
import shutil
"""
LISTED_OPTIMIZER = """
def save(done):  # as Lightning does
    state = dict(model=model.state_dict(), optimizers=[opt.state_dict()], global_step=done)
    torch.save({**state, "pytorch-lightning_version": "2"}, "../latest.pt")
def load():
    if attempt:
        state = torch.load("../latest.pt")
        model.load_state_dict(state["model"])
        opt.load_state_dict(state["optimizers"][0])
    return 10 * attempt
"""
THROUGH_A_BUFFER = """
import io, pathlib
def save(done):
    torch.save(model.state_dict(), buffer := io.BytesIO())
    pathlib.Path("../latest").write_bytes(buffer.getvalue())
def load():
    if attempt:
        model.load_state_dict(torch.load("../latest"))
    return 10 * attempt
"""
SAFETENSORS = """
from safetensors.torch import load_file, save_file
def save(done):
    save_file(model.state_dict(), "../latest.safetensors", {"step": str(done)})
def load():
    if attempt:
        model.load_state_dict(load_file("../latest.safetensors"))
    return 10 * attempt
"""
DISTRIBUTED = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
def save(done):
    weights, state = get_state_dict(model, opt)
    dcp.{save}(dict(model=weights, opt=state), checkpoint_id=f"../at-{{done}}"){wait}
def load():
    if attempt:
        weights, state = get_state_dict(model, opt)
        dcp.load(dict(model=weights, opt=state), checkpoint_id="../at-10")
        set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
    return 10 * attempt
"""

# The setup, and whether the checkpoint itself tells its step.
SCRIPTS = {
    "plain SGD": (SGD, True),
    "fused Adam with skipped steps": (
        "opt = torch.optim.Adam(model.parameters(), fused=True)\n" + SKIPPING,
        True,
    ),
    "an optimizer in a list": (SGD + LISTED_OPTIMIZER, True),
    "only weights, copied": (SGD + WEIGHTS_ONLY, False),
    "through a buffer": (SGD + THROUGH_A_BUFFER, False),
    "safetensors": (SGD + SAFETENSORS, True),
    "distributed": (DISTRIBUTED.format(save="save", wait=""), True),
    "distributed, in the background": (
        DISTRIBUTED.format(save="async_save", wait=".result()"),
        True,
    ),
}


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.kill()


def steps_of(job):
    return [event["step"] for event in job.events("step")]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_resume_goes_on_from_the_checkpoint(job, name):
    setup, tells_its_step = SCRIPTS[name]
    job.run(loop(setup + "SAVE_EVERY = 99 if attempt else 5" + at("between", 13, "kill()")))
    assert any(event.get("skipped") for event in job.events("step")) == (SKIPPING in setup)
    shutil.copytree(job.run_dir, job.folder / "unseen", ignore=shutil.ignore_patterns("saves.*"))

    assert job.run() == [0], job.stderr
    assert steps_of(job) == list(range(10, 20))
    assert job.events("restore")[0]["basis"] == "saved"
    assert gist(job.incident()) == ("killed", 0, 13, 3, True)

    job.run_dir, job.attempts = job.folder / "unseen", 1
    shutil.rmtree(job.folder / "attempt-1-0")
    job.run()
    assert steps_of(job)[0] == (10 if tells_its_step else 0)
    assert job.incident()["lostSteps"] == (3 if tells_its_step else None)


def test_a_counter_that_is_one_behind_yields_to_the_optimizers(job):
    job.run(loop("save = lambda done, save=save: save(done - 1)" + at("between", 13, "kill()")))
    (job.run_dir / "saves.jsonl").unlink()
    job.run()
    assert steps_of(job)[0] == 10


def test_trainer_goes_on_from_its_checkpoint(job):
    script = """
        import os, transformers
        attempt = int(os.environ["ATTEMPT"])
        class Model(nn.Linear):
            def forward(self, x, labels):
                return dict(loss=F.mse_loss(super().forward(x), labels))
        class Stop(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                assert attempt or state.global_step < 7
        rows = [dict(x=torch.randn(4), labels=torch.randn(1)) for _ in range(64)]
        args = transformers.TrainingArguments(
            "../out", max_steps=9, save_steps=5, optim="sgd", use_cpu=True, report_to=[]
        )
        trainer = transformers.Trainer(Model(4, 1), args, train_dataset=rows, callbacks=[Stop])
        trainer.train(resume_from_checkpoint=attempt > 0)
    """
    job.run(script)
    (job.run_dir / "saves.jsonl").unlink()
    assert job.run() == [0], job.stderr
    assert steps_of(job) == [5, 6, 7, 8]
    assert gist(job.incident()) == ("exception", 0, 7, 2, True)


def test_a_rollback_is_an_incident_and_repeats_its_steps(job):
    script = loop("""
        def trouble(point, at):
            global step, trouble
            if (point, at) == ("between", 13):
                step, trouble = load(), lambda *_: None
    """)
    job.run(script, ranks=2)
    assert steps_of(job) == [*range(13), *range(10, 20)]
    assert gist(job.incident()) == ("rollback", 0, 13, 3, True)


def test_loads_that_are_no_resume_leave_the_numbers_alone(job):
    job.run(loop(""))
    script = loop("""
        import copy
        SAVE_EVERY = 99
        def load():
            global teacher
            teacher = copy.deepcopy(model)
            teacher.load_state_dict(torch.load("../latest.pt")["model"])
            return 0

        def trouble(point, step):
            if (point, step) == ("between", 3):
                torch.save(model.state_dict(), "best.pt")
            if (point, step) == ("between", 9):
                current = copy.deepcopy(model.state_dict())
                model.load_state_dict(torch.load("best.pt"))
                with torch.no_grad():
                    model(torch.ones(4))
                model.load_state_dict(current)
    """)
    job.run(script + "model.load_state_dict(torch.load('best.pt')); model(torch.ones(4))")
    assert steps_of(job) == list(range(20))
    assert (job.events("restore"), job.report()["incidents"]) == ([], [])


def test_a_file_that_is_only_read_is_no_resume(job):
    script = loop("""
        def trouble(point, step):
            if (point, step) == ("between", 3):
                torch.save(model.state_dict(), "early.pt")
            if (point, step) == ("between", 9):
                early = torch.load("early.pt")
                model.load_state_dict({key: it * 0.99 for key, it in model.state_dict().items()})
    """)
    job.run(script)
    assert (steps_of(job), job.events("restore")) == (list(range(20)), [])


def test_a_reference_model_from_an_older_checkpoint_does_not_set_the_step(job):
    script = loop("""
        import copy
        def trouble(point, step):
            global reference, unused
            if (point, step, attempt) == ("between", 3, 0):
                torch.save(model.state_dict(), "../early.pt")
            if (point, step, attempt) == ("between", 12, 0):
                kill()
            if (point, step, attempt) == ("between", 10, 1):
                reference = copy.deepcopy(model)
                unused = torch.optim.Adam(reference.parameters())
                reference.load_state_dict(torch.load("../early.pt"))
    """)
    job.run(script)
    job.run()
    assert [event["step"] for event in job.events("restore")] == [10]


@pytest.mark.parametrize("mode", ["torch.device('meta')", "FakeTensorMode()"])
def test_a_dry_run_on_tensors_without_values_is_no_step(job, mode):
    script = loop(f"""
        from torch._subclasses.fake_tensor import FakeTensorMode
        with {mode}:
            sketch = nn.Linear(4, 1)
            sketch_opt = torch.optim.SGD(sketch.parameters())  # torch 2.6 has no Adam on meta
            for _ in range(2):
                sketch(torch.ones(8, 4)).sum().backward()
                sketch_opt.step()
    """)
    job.run(script)
    assert steps_of(job) == list(range(20))
    assert all(event["loss"] > 0 for event in job.events("step"))
    assert (job.events("gap"), job.events("finding")) == ([], [])
