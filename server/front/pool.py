"""The loaded models: each is loaded on demand, and unloaded when it is idle or its memory is needed."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from llama_wizard.errors import UserError
from llama_wizard.server import threads
from llama_wizard.server.failures import ApiError
from llama_wizard.server.front.host import Host, LoadPlan, Memory, ModelProcess, Offer

logger = logging.getLogger(__name__)

# For starting and stopping processes, which can take minutes.
_SLOW = ThreadPoolExecutor(16, "llama-wizard-models")


@dataclass(eq=False)
class Resident:
    """A model that is loading or loaded."""

    offer: Offer
    keep_alive: float
    needs: Memory = field(default_factory=dict)
    process: ModelProcess | None = None
    failure: Exception | None = None  # why it did not load
    requests: int = 0  # under way, or waiting for it to load
    last_used: float = field(default_factory=time.time)
    must_make_room: bool = False  # it takes no new request, so that another model's turn is sure to come
    is_retired: bool = False  # it takes no new request, and goes with its last one
    is_stopping: bool = False
    timer: asyncio.TimerHandle | None = None

    @property
    def expires(self) -> float:
        """When it will be unloaded if no other request comes, as a Unix time."""
        return (time.time() if self.requests else self.last_used) + self.keep_alive


def _short_devices(plan: LoadPlan, staying: Sequence[Resident]) -> list[str]:
    return [
        device
        for device, size in plan.needs.items()
        if size + sum(each.needs.get(device, 0) for each in staying) > plan.capacity[device]
    ]


def choose_evictions(plan: LoadPlan, loaded: Sequence[Resident]) -> list[Resident]:
    """Keeps as many models as fit beside the new one: first the busy ones, then the most recently used."""

    def claim_to_stay(each: Resident) -> tuple[bool, bool, bool, float]:
        return not each.is_retired, each.requests > 0, not each.must_make_room, each.last_used

    staying: list[Resident] = []
    for each in sorted(loaded, key=claim_to_stay, reverse=True):
        if not any(each.needs.get(device) for device in _short_devices(plan, [*staying, each])):
            staying.append(each)
    return [each for each in loaded if each not in staying]


class Pool:
    """Use it only on the event loop. Models load one at a time, in the order in which they were asked for."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.residents: dict[str, Resident] = {}
        self._turn_to_load = asyncio.Lock()
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def acquire(self, offer: Offer) -> tuple[Resident, ModelProcess]:
        """Waits until the model is loaded. It then stays until `release`."""
        while (resident := self.residents.get(offer.id)) and (resident.must_make_room or resident.is_retired):
            await self._changed.wait()
        if resident is None:
            resident = self.residents[offer.id] = Resident(offer, offer.keep_alive)
            self._keep(asyncio.create_task(self._load(resident)))
        resident.requests += 1
        if resident.timer:
            resident.timer.cancel()
        try:
            while not resident.process:
                if resident.failure:
                    raise resident.failure
                await self._changed.wait()
        except BaseException:
            self.release(resident)
            raise
        return resident, resident.process

    def release(self, resident: Resident) -> None:
        resident.requests -= 1
        self._note_use(resident)

    def _note_use(self, resident: Resident) -> None:
        resident.last_used = time.time()
        if resident.process and not resident.requests:
            if resident.is_retired:
                self._stop(resident)
            elif math.isfinite(resident.keep_alive):
                loop = asyncio.get_running_loop()
                resident.timer = loop.call_later(resident.keep_alive, self.retire, resident, "It is idle.")
        self._announce_change()

    def retire(self, resident: Resident, why: str) -> None:
        """Unloads a model once its requests have ended. The next request loads it again."""
        if not resident.is_retired:
            logger.info("Unloading %s. %s", resident.offer.id, why)
            resident.is_retired = True
        if resident.process and not resident.requests:
            self._stop(resident)

    async def wait_until_gone(self, resident: Resident) -> None:
        while self.residents.get(resident.offer.id) is resident:
            await self._changed.wait()

    def _stop(self, resident: Resident) -> None:
        async def stop(process: ModelProcess) -> None:
            try:
                await threads.run_on(_SLOW, process.stop)
            except UserError as error:
                logger.error("%s", error)
            finally:
                self._remove(resident)

        if resident.process and not resident.is_stopping:
            resident.is_stopping = True
            self._keep(asyncio.create_task(stop(resident.process)))

    def _remove(self, resident: Resident) -> None:
        if resident.timer:
            resident.timer.cancel()
        del self.residents[resident.offer.id]
        self._announce_change()

    def _loaded(self) -> list[Resident]:
        return [each for each in self.residents.values() if each.process]

    async def _make_room(self, newcomer: Resident, plan: LoadPlan) -> None:
        """Chooses again whenever a request ends, so that the first model to fall idle is the one that goes."""
        try:
            while newcomer.requests:
                leaving = choose_evictions(plan, self._loaded())
                if not leaving:
                    return
                if any(each.must_make_room and each not in leaving for each in self._loaded()):
                    self._announce_change()
                for each in self._loaded():
                    each.must_make_room = each in leaving
                    if each.must_make_room and not each.requests:
                        self.retire(each, f"{newcomer.offer.id} needs its memory.")
                await self._changed.wait()
            raise ApiError(503, "Every client that asked for this model has left.")
        finally:
            for each in self._loaded():
                each.must_make_room = False
            self._announce_change()

    async def _load(self, resident: Resident) -> None:
        loop = asyncio.get_running_loop()

        def on_exit() -> None:
            with suppress(RuntimeError):  # the loop is closed, since the front is stopping too
                loop.call_soon_threadsafe(self.retire, resident, "Its process has ended.")

        async with self._turn_to_load:
            try:
                held = [each.needs for each in self._loaded()]
                plan = await threads.run_on(_SLOW, lambda: self._host.plan(resident.offer, held))
                await self._make_room(resident, plan)
                logger.info("Loading %s.", resident.offer.id)
                resident.needs = plan.needs
                resident.process = await threads.run_on(_SLOW, lambda: plan.start(on_exit))
            except Exception as error:
                resident.failure = error
                self._remove(resident)
            else:
                self._note_use(resident)
