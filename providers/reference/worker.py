"""The thread that owns the engine. Other threads reach it only through its inbox."""

import logging
import queue
import threading
from dataclasses import dataclass

from llama_wizard.errors import UserError
from llama_wizard.generation import Chunk
from llama_wizard.providers.protocol import Occupancy, Sink
from llama_wizard.providers.reference.engine.continuation import Output
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.text.answer import Answer

logger = logging.getLogger(__name__)

_JOBS_BETWEEN_STEPS = 128  # so that a flood of new requests does not pause the running streams


@dataclass(eq=False)
class Job:
    """A request on its way through the engine, and where its chunks go."""

    answer: Answer
    sink: Sink
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True


class Worker:
    """Steps the engine on a thread of its own while there are jobs, and sends each its chunks."""

    def __init__(self, engine: Engine) -> None:
        self.fault: str | None = None
        self._engine = engine
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: dict[Sequence, Job] = {}
        self._unsent: list[Output] = []
        self._ended_during_step: list[Sequence] | None = None  # the engine can let go of them only afterwards
        self._closing = threading.Lock()  # no job may enter the inbox after it was emptied for good
        self._thread = threading.Thread(target=self._run, name="llama-wizard-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._closing:
            if self.fault:
                raise UserError(self.fault, "Start the model again.")
            self._inbox.put(job)

    def occupancy(self) -> Occupancy:
        scheduler, pool = self._engine.scheduler, self._engine.scheduler.pool
        waiting = len(scheduler.waiting) + self._inbox.qsize()
        return Occupancy(
            len(scheduler.running), waiting, pool.capacity - pool.free, pool.capacity, scheduler.preemptions
        )

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        fault = "The model has been unloaded."
        try:
            while self._take_jobs():
                for sequence in [sequence for sequence, job in self._jobs.items() if job.cancelled]:
                    self._drop(sequence)
                self._step()
            self._send()
        except UserError as error:
            logger.error("%s", error)
            fault = error.problem
        except BaseException as error:  # a panic in a Rust library does not derive from Exception
            logger.exception("The engine stopped.")
            fault = f"The engine stopped: {type(error).__name__}: {error}"
        with self._closing:
            self.fault = fault
        unanswered: list[Job | None] = list(self._jobs.values())
        while not self._inbox.empty():
            unanswered.append(self._inbox.get())
        for job in filter(None, unanswered):
            self._fail(job, UserError(fault, "Start the model again."))

    def _take_jobs(self) -> bool:
        """Waits if there is nothing to do. False when it is time to stop."""
        for _ in range(_JOBS_BETWEEN_STEPS):
            if self._engine.has_work and self._inbox.empty():
                break
            job = self._inbox.get()
            if job is None:
                return False
            try:
                prompt = job.answer.prompt
                self._jobs[self._engine.add(prompt.tokens, prompt.sampling, prompt.scores_prompt, prompt.rules)] = job
            except Exception as error:
                self._fail(job, error)
        return True

    def _step(self) -> None:
        """Where a card does the work, a step's outputs are decoded and sent while it runs the next."""
        ended: list[Sequence] = []
        self._ended_during_step = ended
        outputs = self._engine.step(self._send)
        self._ended_during_step = None
        for sequence in ended:
            self._engine.remove(sequence)
        self._send()  # in case the step had no pass to run
        self._unsent = outputs
        if not (self._engine.waits_for_device and self._engine.has_work):
            self._send()

    def _send(self) -> None:
        outputs, self._unsent = self._unsent, []
        # All are decoded before any is sent, so that a reader's thread wakes once for the whole step.
        events = [(output.sequence, self._decode(output)) for output in outputs]
        for sequence, event in events:
            if event:
                self._deliver(sequence, event)

    def _decode(self, output: Output) -> Chunk | Exception | None:
        if not (job := self._jobs.get(output.sequence)):
            return None
        try:
            return output.error or job.answer.advance(output)
        except Exception as error:  # fails this request, and no other
            return error

    def _deliver(self, sequence: Sequence, event: Chunk | Exception) -> None:
        if not (job := self._jobs.get(sequence)):  # an earlier event of this step ended it
            return
        if isinstance(event, Exception) or event.finish_reason:
            self._drop(sequence)
        try:
            job.sink(event)
        except Exception as error:
            self._drop(sequence)
            self._fail(job, error)

    def _drop(self, sequence: Sequence) -> None:
        self._jobs.pop(sequence, None)
        if self._ended_during_step is None:
            self._engine.remove(sequence)
        else:
            self._ended_during_step.append(sequence)

    @staticmethod
    def _fail(job: Job, error: Exception) -> None:
        try:
            job.sink(error)
        except Exception:
            logger.debug("A request's reader has gone.", exc_info=True)
