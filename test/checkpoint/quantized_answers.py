"""Saves what a quantizing library says that a weight's real values are, beside its checkpoint."""

import json
from pathlib import Path


def answer_errors(name, originals, dequantized):
    """Writes ‖dequantized - original‖ / ‖original‖ for each weight, by name."""
    errors = {
        key: ((real.double() - originals[key].double()).norm() / originals[key].double().norm())
        for key, real in dequantized.items()
    }
    assert errors, f"{name} has no quantized weight"
    Path(f"{name}.errors").write_text(json.dumps({key: it.item() for key, it in errors.items()}))
