"""An ordinary step does no work for each layer, and audits fall on steps that runs share."""

import itertools
import json
import math
import random

import numpy
import pytest

from ulpscope import wiring
from ulpscope.core import clock
from ulpscope.core.budget import StrideBudget
from ulpscope.core.gaps import Gaps
from ulpscope.link.events import encode
from ulpscope.replay.ambient import RandomState
from ulpscope.step.listener import Listener, Listeners

COUNT_CALLS = """
    import sys
    from torch.utils.checkpoint import checkpoint
    class Model(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))

        def forward(self, x):
            return checkpoint(self.layers[1:], x, use_reentrant=False)

    def count(frame, event, _):
        calls[0] += event == "call" and frame.f_globals["__name__"].startswith("ulpscope.")

    for depth in (3, 300):
        model = Model(depth)
        opt = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu")
        for step in range(5):
            calls = [0]
            sys.setprofile(count)
            model.train()
            loss = model(torch.randn(2, 4)).square().mean()
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(opt)
            scaler.update()
            model.zero_grad()
            sys.setprofile(None)
        print(calls[0])
"""


def test_an_ordinary_step_makes_no_more_calls_in_a_deeper_model(train):
    run = train(COUNT_CALLS, ["--no-audits"])
    shallow, deep = map(int, run.stdout.split())
    assert 0 < deep <= shallow
    assert all("loss" in event for event in run.events("step"))


# On step 2, which is an ordinary one, the model does `inside` in the middle of its call.
DURING_A_CALL = """
    import copy, io, pickle, threading
    class Model(nn.Linear):
        def forward(self, x, is_outer=True):
            x = super().forward(x)
            if step == 2 and is_outer:
                {inside}
            return x / (step != 4)  # origin

    def hooks(module):
        return len(module._forward_hooks), len(module._forward_hooks_always_called)

    model = Model(4, 4)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        try:
            loss = model(torch.ones(2, 4)).sum()
        except (KeyError, KeyboardInterrupt) as error:
            print(repr(error), hooks(model))
            loss = model(torch.ones(2, 4), is_outer=False).sum()
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.item(), hooks(model))
"""


@pytest.mark.parametrize(
    "inside",
    [
        "print(hooks(copy.deepcopy(self)), b'ulpscope' in pickle.dumps(self))",
        "x = self(x, is_outer=False)",
        "self.extra = nn.BatchNorm1d(4); x = self.extra(x)",
        "raise KeyError('a bad batch')",
        "raise KeyboardInterrupt",
        "self.register_forward_hook(lambda _, __, output: output * 2)",
        "other = threading.Thread(target=self, args=(x, False)); other.start(); other.join()",
    ],
)
def test_removing_the_hooks_during_a_call_is_invisible(train, inside):
    script = DURING_A_CALL.format(inside=inside)
    run = train(script, ["--no-audits"])
    assert run.stdout == train(script, None).stdout
    assert all("loss" in event for event in run.events("step"))
    assert [(it["step"], it["line"]) for it in run.findings] == [(4, run.line_of("# origin"))]


def test_code_that_a_model_compiles_is_compiled_once(train):
    script = """
        graphs = []
        block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        run = torch.compile(lambda x: block(x), backend=lambda graph, _: graphs.append(1) or graph)
        class Model(nn.Sequential):
            def forward(self, x):
                return run(x)

        model = Model(block)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(6):
            model(torch.ones(2, 4)).sum().backward()
            opt.step()
        print(len(graphs))
    """
    assert train(script, ["--no-audits"]).stdout == "1\n"


def audited_steps(monkeypatch, step_seconds, audit_seconds):
    """The steps that a budget takes, and the share of the time after start-up that they cost."""
    seconds = [0.0]
    monkeypatch.setattr(clock, "timer", lambda: seconds[0])
    budget, taken = StrideBudget(up_front=5, share=0.01), []
    for step in range(20_000):
        if budget.takes(step):
            taken.append(step)
            with budget.charged():
                seconds[0] += audit_seconds
        seconds[0] += step_seconds
    later = [step for index, step in enumerate(taken) if step != index]
    return later, len(later) * audit_seconds / seconds[0]


def test_machines_of_any_speed_audit_the_same_steps_within_their_budget(monkeypatch):
    speeds = itertools.product([0.02, 0.05, 0.3], [0.03, 0.11, 0.4])
    runs = [audited_steps(monkeypatch, *seconds) for seconds in speeds]
    assert all(0.004 < share <= 0.0105 for _, share in runs)
    for (sparse, _), (dense, _) in itertools.pairwise(sorted(runs, key=lambda run: len(run[0]))):
        assert {step for step in sparse if step > 2048} <= set(dense)


def test_a_listener_that_is_switched_on_during_an_event_hears_that_event():
    heard = []

    class Later(Listener):
        part, starts_active = "later", False

        def backward_begins(self):
            heard.append("backward")
            self.is_active = False

        def save_begins(self):
            heard.append("save")

    class Earlier(Listener):
        part = "earlier"

        def backward_begins(self):
            later.is_active = len(heard) == 1

    later, listeners = Later(None), Listeners(Gaps(None))
    listeners.extend([Earlier(None), later])
    listeners.tell(Listener.backward_begins)
    listeners.tell(Listener.save_begins)
    listeners.tell(Listener.backward_begins)
    listeners.tell(Listener.backward_begins)
    assert heard == ["save", "backward"]


def test_no_listener_hides_its_switch_behind_a_class_attribute():
    classes = [Listener, *wiring.INTEGRATIONS]
    for cls in classes:
        classes += cls.__subclasses__()
    assert {it for it in classes if "is_active" in vars(it)} == {Listener}


def test_the_kept_state_of_numpys_generator_is_never_stale():
    owner, original = numpy.random.rand.__self__, numpy.random.get_bit_generator()
    changes = [
        lambda: None,
        numpy.random.rand,
        numpy.random.randn,  # Every second draw only uses up a cached value.
        lambda: numpy.random.rand(312),  # A whole block, which leaves the position as it was.
        lambda: numpy.random.seed(choices.randrange(3)),
        lambda: numpy.random.set_bit_generator(numpy.random.MT19937(choices.randrange(3))),
        lambda: numpy.random.set_bit_generator(numpy.random.PCG64(1)),
    ]
    choices = random.Random(0)
    try:
        for change in choices.choices(changes, [3, 3, 6, 2, 1, 2, 1], k=300):
            change()
            kept, now = RandomState([]), owner.get_state(legacy=False)
            expected = numpy.random.randn(3).tolist()
            kept.restore_if_global(owner)
            assert numpy.random.randn(3).tolist() == expected
            owner.set_state(now)
    finally:
        numpy.random.set_bit_generator(original)


def test_the_kept_state_of_pythons_generator_is_never_stale():
    changes = [
        lambda: None,
        random.random,
        lambda: random.gauss(0, 1),  # Every second draw only uses up a cached value.
        lambda: random.getrandbits(32 * 624),  # A whole block, which leaves the position as it was.
        lambda: random.seed(choices.randrange(3)),
    ]
    choices, original = random.Random(0), random.getstate()
    try:
        for change in choices.choices(changes, [3, 3, 6, 2, 1], k=300):
            change()
            kept, expected = RandomState([]), random.getstate()
            random.seed(7)
            kept.restore_if_global(random.random.__self__)
            assert random.getstate() == expected
    finally:
        random.setstate(original)


def test_an_event_is_written_as_the_json_library_would_write_it():
    numbers = {"step": 7, "a": 1e-07, "b": -1.5e22, "c": numpy.float64(0.1), "skipped": True}
    fields = {"type": 'a "層"', **numbers, "shares": [{"layer": "x", "share": 0.5}]}
    assert encode({**fields, "absent": None}) == json.dumps(fields, separators=(",", ":"))
    assert encode({"loss": math.nan, "norm": -math.inf}) == '{"loss":"NaN","norm":"-Infinity"}'
