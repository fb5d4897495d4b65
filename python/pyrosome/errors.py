"""The package's exceptions. Like DeepEP's, all are RuntimeErrors."""


class Error(RuntimeError):
    """Any failure. `rank` is the other rank that it is about, if there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class InputError(Error, ValueError):
    """This rank passed a bad argument. The buffer still works."""


class OutOfRangeError(InputError, IndexError):
    """An expert or a table row does not exist."""


class RefusedError(Error):
    """Another rank passed a bad argument, or the ranks disagree. The buffer still works."""


class PeerTimeoutError(Error):
    """A rank did not answer in time."""


class PeerLostError(Error):
    """A rank died, was cut off or left."""


class SetupError(Error):
    """The ranks could not be linked."""


class UnsupportedError(Error, NotImplementedError):
    """The path that these tensors take lacks what was asked for."""
