"""Compiled code. Every way to compile, and the compiler's own faults, are in tests/full."""

from compiling import FAULTS, check_unchanged, compiled_script, places
from origins import BAD_STEP


def test_a_compiled_step_is_checked_measured_and_compiled_as_without_the_probe(train):
    source = compiled_script(
        "the whole step", FAULTS["backward"], setup="OPTIONS['backend'] = 'eager'"
    )
    run = train(source)
    assert places(run) == [
        ("singular-gradient", BAD_STEP, "backward", "middle", run.line_of("# origin"))
    ]
    assert [(it["step"], "loss" in it) for it in run.events("step")] == [
        (n, True) for n in range(8)
    ]
    assert all("outputGradient" in layer for layer in run.events("layers")[0]["layers"])
    check_unchanged(run, train(source, None))
