"""Compiles a grammar once in a child process, to learn that compiling it here is safe.

A few kilobytes of schema can make llguidance overflow its stack or run for minutes, and no thread can be stopped.
This file is also the child's program, so it imports nothing of ours.
"""

import resource
import subprocess
import sys
import threading
from contextlib import suppress

MOST_SECONDS = 3  # of processor time
MOST_BYTES = 2**30
_STACK_BYTES = 2**21  # less than a server's thread has
_SURELY_SAFE_LENGTH = 2**13


def is_safe_to_compile(lark: str) -> bool:
    # Starting a process takes 50 ms. A short grammar is spared that, unless it has regular expressions of its own.
    if len(lark) <= _SURELY_SAFE_LENGTH and '"pattern' not in lark and "%lark" not in lark:
        return True
    child = subprocess.run(
        [sys.executable, "-P", __file__],
        input=lark.encode(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=False,
    )
    return child.returncode >= 0  # each limit ends the child with a signal


def _compile_within_limits() -> None:
    from llguidance import LLMatcher

    limits = {resource.RLIMIT_CPU: MOST_SECONDS, resource.RLIMIT_DATA: MOST_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # the limit is lower already, or this system has none of that kind
            resource.setrlimit(kind, (limit, limit))
    grammar = LLMatcher.grammar_from_lark(sys.stdin.buffer.read().decode())
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=LLMatcher.validate_grammar, args=[grammar])
    compiling.start()
    compiling.join()


if __name__ == "__main__":
    _compile_within_limits()
