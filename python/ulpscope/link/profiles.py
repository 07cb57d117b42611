"""An editor's request for a precision profile, passed from the socket's thread to the trainer's."""


class ProfileRequests:
    def __init__(self) -> None:
        self.is_wanted = False
        self.is_cancelled = False

    def ask(self) -> None:
        self.is_wanted, self.is_cancelled = True, False

    def cancel(self) -> None:
        self.is_wanted, self.is_cancelled = False, True

    def taken(self) -> None:
        """The trainer has begun to record."""
        self.is_wanted = self.is_cancelled = False
