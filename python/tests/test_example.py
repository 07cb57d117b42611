from pathlib import Path

from trainer import DEVICE

EXAMPLE = Path(__file__).parents[2] / "examples" / "fp16_overflow" / "train.py"


def example(*arguments):
    return f"""
        import runpy, sys
        sys.argv[1:] = {["--device", DEVICE, *arguments]}
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """


def test_it_overflows_in_float16_and_the_suggested_fix_cures_it(train):
    (found,) = train(example(), ["--on-fault", "exit"], exit_code=3).findings
    assert found["kind"] == "overflow"
    assert found["module"].endswith("mlp.down")
    assert "bfloat16" in found["fix"]

    cured = train(example("--dtype", "bfloat16"))
    assert cured.findings == []
    losses = [event["loss"] for event in cured.events("step") if "loss" in event]
    assert len(losses) > found["step"] + 20
    assert sum(losses[-20:]) < sum(losses[:20])
