"""vLLM behind the provider protocol: a supervised server on loopback, reached as any remote one is."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from llama_wizard import hardware, hub
from llama_wizard.errors import MachineError, UserError
from llama_wizard.files import home
from llama_wizard.generation import Chunk, Request
from llama_wizard.providers.protocol import ProviderInfo, Reporter, Sink
from llama_wizard.providers.quantization import shortest_name
from llama_wizard.providers.remote.connection import Call, Endpoint
from llama_wizard.providers.remote.provider import Client
from llama_wizard.providers.vllm.command import LOOPBACK, serve_arguments
from llama_wizard.providers.vllm.config import VllmConfig, find_program
from llama_wizard.providers.vllm.supervisor import Supervisor
from llama_wizard.text_files import TextFiles
from llama_wizard.units import counted

_LOGS_KEPT = 10


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _new_log() -> Path:
    folder = home() / "vllm"
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("*.log"))[: 1 - _LOGS_KEPT]:
        old.unlink(missing_ok=True)
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"


def _variables(config: VllmConfig, program: str, key: str) -> dict[str, str]:
    # On one node, keep vLLM's workers on loopback. By default they listen on the machine's outward address.
    alone = {"VLLM_HOST_IP": LOOPBACK} if config.nnodes == 1 else {}
    # vLLM compiles kernels with the ninja that is installed beside it.
    path = os.pathsep.join([str(Path(program).parent), *os.get_exec_path()])
    ours = {"VLLM_API_KEY": key, "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1", "PATH": path}
    return {**alone, **os.environ, **ours}


def _own_gpus(config: VllmConfig) -> list[hardware.Gpu]:
    """The GPUs that this node will use. Finding none is no error: vLLM has builds for devices that we don't know."""
    found, first, needed = hardware.gpus(), int(config.device.partition(":")[2] or 0), config.ranks // config.nnodes
    if found and len(found) < first + needed:
        raise MachineError(
            f"vLLM needs {counted(first + needed, 'GPU')} here, and this machine has {len(found)}.",
            "Change device, lower tensor_parallel_size or pipeline_parallel_size, or raise nnodes.",
        )
    return found[first : first + needed]


def _has_chat_template(config: VllmConfig, folder: Path) -> bool:
    adapter = hub.fetch_adapter(config.adapter) if config.adapter else None
    return bool(TextFiles(folder, adapter).templates()) or "--chat-template" in (config.extra_args or "")


class VllmProvider:
    """Starts `vllm serve` on loopback, and forwards requests to it."""

    def __init__(self, config: VllmConfig, reporter: Reporter) -> None:
        gpus, program = _own_gpus(config), str(find_program())
        config.download(reporter)
        folder, port, key = hub.fetch(config.model, config.revision), _free_port(), secrets.token_urlsafe(32)
        command = [program, *serve_arguments(config, folder, port, gpus, reporter.warn)]
        self._url, self._answers, log = f"http://{LOOPBACK}:{port}", config.node_rank == 0, _new_log()
        self._supervisor = Supervisor(command, _variables(config, program, key), log, self._is_healthy, key)
        self._client: Client | None = None
        reporter.progress(f"Starting vLLM, which logs to {log}", 0, None)
        try:
            self._supervisor.start()
            if self._answers:
                self._client = Client(Endpoint(f"{self._url}/v1", key), config.model)
        except BaseException:
            self._supervisor.close()
            raise
        # One node of several can't rejoin the others.
        threading.Thread(target=self._supervisor.watch, args=(config.starts_alone, reporter.warn), daemon=True).start()
        node = f", as node {config.node_rank} of {config.nnodes}" if config.nnodes > 1 else ""
        self.info = ProviderInfo(
            config.model,
            f"Running under vLLM with quantization {shortest_name(config.quantization)}, on "
            f"{config.tensor_parallel_size} tensor by {config.pipeline_parallel_size} pipeline ranks{node}. "
            f"Its log is {log}",
            config.context_length(folder),
            _has_chat_template(config, folder),
            device="cuda" if config.device == "auto" else config.device,
            max_batch_size=config.max_batch_size,
        )

    def _is_healthy(self) -> bool:
        """A node other than the first has no HTTP server to ask."""
        try:
            if self._answers:
                Call(Endpoint(self._url)).get(f"{self._url}/health")
        except UserError:
            return False
        return True

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        if fault := self._supervisor.fault:
            raise UserError(fault)
        if not self._client:
            raise UserError("This node only computes its part of the model.", "Send requests to node 0.")

        def explained(event: Chunk | Exception) -> None:
            # The client's advice about base_url is no use for a server of our own.
            is_lost = isinstance(event, UserError) and "base_url" in event.fix
            sink(UserError("vLLM stopped answering.", "See its log, and try again.") if is_lost else event)

        return self._client.submit(request, explained)

    def fault(self) -> str | None:
        return self._supervisor.fault or (None if self._is_healthy() else "vLLM reports that it can't generate.")

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._supervisor.close()
