"""The error with which the probe declines an editor's request."""


class Refusal(Exception):
    """A request that cannot be met. The message is for the user, and the code for programs."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
