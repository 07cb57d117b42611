"""The training step: what it holds, how it is followed, and how listeners hear of it."""
