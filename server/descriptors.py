"""Shares out the file descriptors that the system allows this process."""

import sys
from contextlib import suppress
from functools import cache

_WANTED = 8192


@cache
def _allowed() -> int:
    """Raises the limit first. Shells start programs with as few as 256, though the system lets them take more."""
    if sys.platform == "win32":  # it has no such limit on sockets
        return _WANTED
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (_WANTED if limit == resource.RLIM_INFINITY else min(limit, _WANTED) for limit in limits)
    if soft < hard:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
            return hard
    return soft


def most_connections() -> int:
    """Half of the descriptors. The rest are for the provider, which may open a connection for each request."""
    return _allowed() // 2


def most_requests() -> int:
    """Fewer than the connections, so that a health check always finds one."""
    return most_connections() * 3 // 4
