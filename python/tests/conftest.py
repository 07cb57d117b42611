import pytest

from trainer import Trainer


@pytest.fixture
def start(tmp_path):
    """Starts a trainer, and kills it after the test if it still runs."""
    started = []

    def start(script, flags=()):
        started.append(Trainer(tmp_path / str(len(started)), script, flags))
        return started[-1]

    yield start
    for trainer in started:
        trainer.process.kill()


@pytest.fixture
def train(start):
    """Runs a trainer to its end, and checks that no part of the probe failed."""

    def train(script, flags=(), exit_code=0):
        trainer = start(script, flags).finish()
        assert trainer.exit_code == exit_code, trainer.stderr
        assert "turned off" not in trainer.stderr, trainer.stderr
        return trainer

    return train
