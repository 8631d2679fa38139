"""The thread that owns the engine. Other threads reach it only through its inbox."""

import logging
import queue
import threading
from dataclasses import dataclass

from llama_wizard.errors import UserError
from llama_wizard.providers.protocol import Sink
from llama_wizard.providers.reference.answer import Answer
from llama_wizard.providers.reference.engine import Engine, Output
from llama_wizard.providers.reference.scheduler import Sequence

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    answer: Answer
    sink: Sink
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.fault: str | None = None
        self._engine = engine
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: dict[Sequence, Job] = {}
        self._closing = threading.Lock()  # no job may enter the inbox after it was emptied for good
        self._thread = threading.Thread(target=self._run, name="llama-wizard-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._closing:
            if self.fault:
                raise UserError(self.fault, "Start the model again.")
            self._inbox.put(job)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        fault = "The model has been unloaded."
        try:
            while self._take_jobs():
                for sequence in [sequence for sequence, job in self._jobs.items() if job.cancelled]:
                    self._drop(sequence)
                for output in self._engine.step():
                    self._deliver(output)
        except Exception as error:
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
        while not (self._engine.has_work and self._inbox.empty()):
            job = self._inbox.get()
            if job is None:
                return False
            try:
                self._jobs[self._engine.add(job.answer.prompt, job.answer.sampling, job.answer.scores_prompt)] = job
            except Exception as error:
                self._fail(job, error)
        return True

    def _deliver(self, output: Output) -> None:
        job = self._jobs[output.sequence]
        try:
            if output.error:
                raise output.error
            chunk = job.answer.advance(output)
            if chunk and chunk.finish_reason:
                self._drop(output.sequence)
            if chunk:
                job.sink(chunk)
        except Exception as error:  # one request's failure is its own
            self._drop(output.sequence)
            self._fail(job, error)

    def _drop(self, sequence: Sequence) -> None:
        self._engine.remove(sequence)
        self._jobs.pop(sequence, None)

    @staticmethod
    def _fail(job: Job, error: Exception) -> None:
        try:
            job.sink(error)
        except Exception:
            logger.debug("A request's reader has gone.", exc_info=True)
