"""Secrets and terminal escapes stay out of what the probe and the command line write."""

import json
import subprocess

import pytest
import torch

from attempts import CLI
from trainer import FIXTURES
from ulpscope.core.redact import hide, is_secret, secrets_among

VECTORS = json.loads((FIXTURES / "protocol" / "secrets.json").read_text(encoding="utf-8"))


def test_the_rule_gives_the_shared_answers():
    assert [[text, hide(text)] for text, _ in VECTORS["texts"]] == VECTORS["texts"]
    assert [hide(hidden) for _, hidden in VECTORS["texts"]] == [it for _, it in VECTORS["texts"]]
    settings = [[name, value, is_secret(name, value)] for name, value, _ in VECTORS["settings"]]
    assert settings == VECTORS["settings"]


def test_a_process_knows_its_own_secrets():
    arguments = ["--token", "made up 1", "--max_tokens", "1000000", "db=a://me:made-up-2@b.invalid"]
    environment = {"WANDB_API_KEY": "made-up-3", "TOKENIZER": "gpt2-large", "HF_TOKEN": "1"}
    assert secrets_among(arguments, environment) == {"made up 1", "made-up-2", "made-up-3"}


@pytest.mark.parametrize(
    "ending",
    [
        "raise RuntimeError(f'{sys.argv[2]} was refused by https://me:made-up-2@hub.invalid')",
        "sys.exit('refused ' + 'x' * 283 + sys.argv[2])",
    ],
)
def test_an_exception_brings_no_secret_into_the_record_or_a_report(train, ending):
    script = f"import sys\nsys.argv += ['--token', 'made-up-1']\n{ending}"
    trainer = train(script, exit_code=1)
    (failure,) = trainer.events("failure")
    assert "refused" in failure["error"] and "(hidden)" in failure["error"]
    html = trainer.run_dir / "report.html"
    printed = _run("report", trainer.run_dir, "--html", html)
    assert "refused" in printed
    for text in (printed, *(path.read_text() for path in trainer.run_dir.iterdir())):
        assert "made-up" not in text


def test_a_name_cannot_drive_the_terminal(train):
    trainer = train(r"""
        model = nn.Sequential()
        model.add_module("a\x1b[2J\rb", nn.Linear(2, 1))
        model[0].weight.data[0, 0] = float("nan")
        model(torch.ones(1, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """)
    assert r"a\x1b[2J\x0db" in trainer.stderr
    assert "\x1b" not in trainer.stderr


def test_inspect_hides_saved_secrets(tmp_path):
    names = ("token", "wandb_key", "aws_secret_access_key")
    saved = {
        "args": {**dict.fromkeys(names, "made-up"), "max_tokens": 512, "tokenizer": "gpt2"},
        "argv": ["train.py", "--token", "made-up", "--hf_token=made-up"],
        "weight": torch.ones(1),
    }
    torch.save(saved, tmp_path / "a.pt")
    for flags in ([], ["--json"]):
        printed = _run("inspect", tmp_path / "a.pt", *flags)
        assert "made-up" not in printed
        assert "512" in printed and "gpt2" in printed


def _run(*arguments):
    done = subprocess.run(["node", CLI, *arguments], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr
