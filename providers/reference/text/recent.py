"""Remembers the last few results of costly work, since each of a request's `n` choices asks for the same."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_KEPT = 4
Result = TypeVar("Result")


class Recent(Generic[Result]):
    """A small cache whose keys may hold lists and dictionaries. The order of a dictionary's keys counts."""

    def __init__(self) -> None:
        self._results: dict[bytes, Result] = {}
        self._lock = threading.Lock()

    def get(self, inputs: object, compute: Callable[[], Result]) -> Result:
        try:
            key = hashlib.sha256(pickle.dumps(inputs)).digest()
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError):  # a Python caller may pass anything
            return compute()
        with self._lock:
            result = self._results.pop(key, None)
        if result is None:
            result = compute()
        with self._lock:
            self._results[key] = result
            while len(self._results) > _KEPT:
                del self._results[next(iter(self._results))]
        return result
