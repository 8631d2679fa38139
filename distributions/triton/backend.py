"""Our engine as a decoupled model of Triton's Python back end. Only Triton can import this.

Exported repositories name this module and its class, so neither may move.
"""

import json
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton_api

from llama_wizard.distributions.triton.tensors import INPUTS, OUTPUTS, SETTINGS_FILE
from llama_wizard.distributions.yaml_file import read_distribution
from llama_wizard.errors import BadInputError, MachineError, OptionError
from llama_wizard.generation import Chunk, Json
from llama_wizard.providers.registry import start_provider
from llama_wizard.server.failures import as_api_error
from llama_wizard.server.order import join_chunks
from llama_wizard.server.triton.routes import GenerateBody, TritonWriter

_SECONDS_BETWEEN_CHECKS = 0.1  # Triton does not announce a cancelled request, so we poll


@dataclass(eq=False)
class _Answer:
    sender: Any
    writer: TritonWriter
    streams: bool
    cancel: Callable[[], None] | None = None
    held: list[Chunk] = field(default_factory=list)


def _read_body(request: Any) -> GenerateBody:
    """Options that are not declared as inputs arrive as parameters. Read both, so that none is ignored."""
    parameters = json.loads(request.parameters() or "{}")
    given: Json = {key: value for key, value in parameters.items() if not key.startswith("triton_")}
    for tensor in request.inputs():
        try:
            values = [item.decode() if isinstance(item, bytes) else item for item in tensor.as_numpy().ravel().tolist()]
        except UnicodeDecodeError:
            raise BadInputError(f"{tensor.name()} is not UTF-8 text.") from None
        given[tensor.name()] = values if INPUTS[tensor.name()].is_list else values[0]
    body = GenerateBody.model_validate(given)
    if body.n > 1:
        raise OptionError("n", "This model gives one answer for each request.", "Send several requests.")
    return body


def _tensor(name: str, value: Any) -> Any:
    if OUTPUTS[name].type == "STRING":
        return triton_api.Tensor(name, np.array([value.encode(errors="replace")], dtype=object))
    return triton_api.Tensor(name, np.array(value, dtype=np.float32).reshape(-1))


def _finish(sender: Any, response: Any) -> None:
    sender.send(response, flags=triton_api.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _fail(sender: Any, message: str, code: Any) -> None:
    _finish(sender, triton_api.InferenceResponse(error=triton_api.TritonError(message, code)))


def _refuse(sender: Any, error: Exception) -> None:
    failure, codes = as_api_error(error), triton_api.TritonError
    _fail(sender, failure.message, {400: codes.INVALID_ARG, 503: codes.UNAVAILABLE}.get(failure.status, codes.INTERNAL))


def _require_matching_numpy() -> None:
    """A back end that was built for numpy 1 garbles every tensor under numpy 2, without an error."""
    program = Path("/proc/self/exe")  # Triton's own, whose pybind11 names the numpy modules that it knows
    code = program.read_bytes() if program.exists() and not np.__version__.startswith("1.") else b""
    if b"numpy.core.multiarray" in code and b"numpy._core" not in code:
        raise MachineError(f"This Triton can't work with numpy {np.__version__}.", "Run `pip install 'numpy<2'`.")


class TritonPythonModel:
    """The class that Triton's Python back end looks for, with the methods that it calls."""

    def initialize(self, arguments: dict[str, str]) -> None:
        _require_matching_numpy()
        path = Path(arguments["model_repository"], arguments["model_version"], SETTINGS_FILE)
        self._name = arguments["model_name"]
        self._provider = start_provider(read_distribution(path).provider)
        triton_api.Logger.log_info(self._provider.info.summary)
        self._open: set[_Answer] = set()
        self._events: queue.SimpleQueue[tuple[_Answer, Chunk | Exception] | None] = queue.SimpleQueue()
        # Sending waits for Triton, which the engine's thread must not do.
        self._courier = threading.Thread(target=self._send_events, daemon=True)
        self._courier.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._start(request)

    def _start(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            body = _read_body(request)
            (wanted,) = body.order(body.stream).requests
        except Exception as error:
            _refuse(sender, error)
            return
        answer = _Answer(sender, TritonWriter(self._name, body), body.stream)
        self._open.add(answer)
        try:
            answer.cancel = self._provider.submit(wanted, lambda event: self._events.put((answer, event)))
        except Exception as error:
            self._events.put((answer, error))

    def _send(self, answer: _Answer, event: Chunk | Exception) -> None:
        if isinstance(event, Exception):
            self._open.remove(answer)
            _refuse(answer.sender, event)
            return
        answer.held.append(event)
        if not (event.finish_reason or (answer.streams and (event.text or event.scores))):
            return
        joined, answer.held = join_chunks(answer.held), []
        outputs = answer.writer.piece(0, joined) | {"finish_reason": event.finish_reason}
        response = triton_api.InferenceResponse(
            [_tensor(name, outputs[name]) for name in OUTPUTS if outputs.get(name) is not None]
        )
        if event.finish_reason:
            self._open.remove(answer)
            _finish(answer.sender, response)
        else:
            answer.sender.send(response)

    def _drop_cancelled(self) -> None:
        for answer in list(self._open):
            if answer.cancel and answer.sender.is_cancelled():
                answer.cancel()
                self._open.remove(answer)
                _fail(answer.sender, "The request was cancelled.", triton_api.TritonError.CANCELLED)

    def _send_next(self) -> bool:
        """False when it is time to stop."""
        try:
            item = self._events.get(timeout=_SECONDS_BETWEEN_CHECKS)
        except queue.Empty:
            return True
        if item and item[0] in self._open:
            try:
                self._send(*item)
            except triton_api.TritonModelException as error:  # other requests must still be answered
                triton_api.Logger.log_warn(f"A response could not be sent: {error}")
        return item is not None

    def _send_events(self) -> None:
        checked = time.monotonic()
        while self._send_next():
            if time.monotonic() - checked >= _SECONDS_BETWEEN_CHECKS:
                self._drop_cancelled()
                checked = time.monotonic()

    def finalize(self) -> None:
        self._provider.close()
        self._events.put(None)
        self._courier.join()
