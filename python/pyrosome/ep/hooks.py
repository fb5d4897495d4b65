"""Receive hooks."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ..errors import Error

T = TypeVar("T")


class Hook(Generic[T]):
    """Ends a transfer on the first call. Later calls give the same result."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish
        self._results: list[T] = []

    def __call__(self) -> T:
        finish, self._finish = self._finish, None
        if finish:
            self._results.append(finish())
        if not self._results:
            raise Error("this hook has failed, or is running on another thread; start a new call")
        return self._results[0]
