"""Starts the followers and watches them. The first to fail ends them all."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from llama_wizard.errors import MachineError, UserError, describe_os_error
from llama_wizard.providers.reference.parallel import follower, pipes

_START_AGAIN = "Start the model again."
# A death breaks the others' exchanges a moment before it can be seen itself.
_SECONDS_TO_FIND_CAUSE = 0.5


def _describe_end(rank: int, size: int, status: int) -> MachineError:
    if status >= 0:
        return MachineError(f"Rank {rank} of {size} exited with status {status}.", _START_AGAIN)
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = ", which the system also sends when memory runs out" if name == "SIGKILL" else ""
    return MachineError(f"Rank {rank} of {size} was ended by {name}{hint}.", _START_AGAIN)


class Followers:
    """Ranks 1 and up. `on_failure` runs once they have all been ended."""

    def __init__(self, size: int, on_failure: Callable[[], None]) -> None:
        self.failure: UserError | None = None
        self._size, self._on_failure = size, on_failure
        self._processes: list[subprocess.Popen[bytes]] = []
        self._replies: list[queue.SimpleQueue[object]] = []
        self._watchers: list[threading.Thread] = []
        self._failing, self._has_failed = threading.Lock(), threading.Event()

    def start(self) -> None:
        # They import what we would, and nothing from the current folder.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        for rank in range(len(self._processes) + 1, self._size):
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", follower.__name__, str(rank), str(self._size)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=environment,
                    start_new_session=True,  # out of reach of the terminal's signals
                )
            except OSError as error:
                problem = f"Can't start rank {rank} of {self._size}: {describe_os_error(error)}."
                raise MachineError(problem, "Lower tensor_parallel_size, or free some memory.") from error
            self._processes.append(process)
            self._replies.append(queue.SimpleQueue())
            self._watchers.append(threading.Thread(target=self._watch, args=(rank,), daemon=True))
            self._watchers[-1].start()

    def _watch(self, rank: int) -> None:
        process, replies = self._processes[rank - 1], self._replies[rank - 1]
        assert process.stdout is not None
        with process.stdout:
            for reply in map(pickle.loads, pipes.frames(process.stdout)):
                if isinstance(reply, UserError):
                    self.fail(reply, may_be_an_effect=True)
                else:
                    replies.put(reply)
        self.fail(_describe_end(rank, self._size, process.wait()))
        replies.put(None)

    def fail(self, error: UserError, may_be_an_effect: bool = False) -> UserError:
        """Returns the first failure, which caused any others."""
        if may_be_an_effect:
            self._has_failed.wait(_SECONDS_TO_FIND_CAUSE)
        with self._failing:
            if self.failure is None:
                self.failure = error
                self._has_failed.set()
                for process in self._processes:
                    process.kill()
                self._on_failure()
            return self.failure

    def require_alive(self) -> None:
        if self.failure:
            raise self.failure

    def tell(self, rank: int, order: object) -> None:
        pipe = self._processes[rank - 1].stdin
        assert pipe is not None
        try:
            pipes.send(pipe, order)
        except OSError:
            self._has_failed.wait()  # its watcher says how it ended
            self.require_alive()

    def replies(self) -> list[object]:
        """Waits for one from each."""
        replies = []
        for each in self._replies:
            replies.append(each.get())
            self.require_alive()
        return replies

    def close(self) -> None:
        self.fail(UserError("The model has been unloaded.", _START_AGAIN))
        for process in self._processes:
            process.kill()  # one that started after another had failed
            process.wait()
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.close()
        for watcher in self._watchers:
            watcher.join()
