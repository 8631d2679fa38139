"""Threads for work that would hold up the event loop. Each kind has its own, so that none waits for another kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Few, since each may hold a large request's working memory, and all take the processor from the engine.
COSTLY = ThreadPoolExecutor(2, "llama-wizard-costly")
QUICK = ThreadPoolExecutor(4, "llama-wizard-quick")
HEALTH = ThreadPoolExecutor(8, "llama-wizard-health")


async def run_on(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Cancelling the call drops work that has not begun."""
    return await asyncio.get_running_loop().run_in_executor(threads, work)
