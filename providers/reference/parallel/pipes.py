"""How the leader and a follower talk: pickles, over pipes that no other process holds."""

import pickle
import struct
from collections.abc import Iterator
from typing import IO

_LENGTH = struct.Struct("<Q")


def send(pipe: IO[bytes], message: object) -> None:
    data = pickle.dumps(message)
    pipe.write(_LENGTH.pack(len(data)) + data)
    pipe.flush()


def frames(pipe: IO[bytes]) -> Iterator[bytes]:
    """Pickles, until the other end has gone."""
    while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(data := pipe.read(length)) < length:
            return
        yield data
