"""The program of every rank but the first: `python -m` this, with its rank and the size."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import IO

from llama_wizard.errors import MachineError, UserError
from llama_wizard.providers.reference.parallel import pipes


def _listen(orders: IO[bytes], inbox: queue.SimpleQueue[bytes]) -> None:
    """However the leader ends, the system closes its pipe. This thread sees that even during a load or a step."""
    for frame in pipes.frames(orders):
        inbox.put(frame)
    os._exit(0)


def _obey(rank: int, size: int, inbox: queue.SimpleQueue[bytes], replies: IO[bytes]) -> None:
    from llama_wizard.providers.reference.model.link import Link
    from llama_wizard.providers.reference.parallel.orders import Follower

    follower = Follower(Link(rank, size))
    while True:
        if reply := pickle.loads(inbox.get())(follower):
            pipes.send(replies, reply)


def main(rank: int, size: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the leader's to interpret
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the replies
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(sys.stdin.buffer, inbox))
    listener.start()  # before torch, which takes seconds to import
    try:
        _obey(rank, size, inbox, replies)
    except BaseException as error:
        with suppress(OSError):
            pipes.send(replies, error if isinstance(error, UserError) else describe_failure(rank, size, error))
    # Leaving now would break the others' exchanges, and they might be blamed first. The leader ends us.
    listener.join()


def describe_failure(rank: int, size: int, error: BaseException) -> MachineError:
    cause = traceback.format_exception_only(error)[0].partition("\n")[0].rstrip(".")
    is_memory = "MemoryError" in type(error).__name__
    fix = "Lower max_batch_size, or free some memory." if is_memory else "Start the model again."
    return MachineError(f"Rank {rank} of {size} failed: {cause}.", fix)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
