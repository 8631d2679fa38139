"""Servers on a free loopback port: a real `llama serve` process, or the application over any provider."""

import json
import re
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from llama_wizard.generation import Chunk
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderInfo
from llama_wizard.server.app import create_app
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.connections import HttpServer
from llama_wizard.server.listener import open_port
from support.cli import PROGRAM, environment
from support.processes import HANG_SECONDS


@dataclass
class Server:
    process: subprocess.Popen | None
    port: int
    log: Path | None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self, api_key="unused", **options):
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)  # plain HTTP, so no certificates to load
        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=90, http_client=direct, **options)

    def send(self, path, body=None, method=None, **headers):
        """The open connection. A body that is not bytes goes as JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=90)
        raw = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, raw, headers)
        return connection

    def fetch(self, path, body=None, method=None, **headers):
        with closing(self.send(path, body, method, **headers)) as connection:
            response = connection.getresponse()
            return response, response.read().decode()

    def request(self, path, body=None, **headers):
        """The status and JSON, for what the client would never send."""
        response, text = self.fetch(path, body, **headers)
        return response.status, json.loads(text or "null")

    def events(self, path, body):
        response, text = self.fetch(path, body)
        assert response.getheader("content-type") == "text/event-stream; charset=utf-8", text
        payloads = [event.removeprefix("data: ") for event in text.split("\n\n") if event]
        return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]

    def metrics(self):
        samples = (s for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for s in family.samples)
        return {" ".join([s.name.removeprefix("llama_wizard_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, **expected):
        """Until the metrics have these values."""
        deadline = time.monotonic() + 60
        while not expected.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, {name: metrics[name] for name in expected}
            time.sleep(0.01)
        return metrics


@contextmanager
def serving(folder, *arguments, program=PROGRAM, may_fail=False, **variables):
    log = folder / "server.log"
    command = [*program, "serve", *map(str, arguments), "--port", "0"]
    env = environment(LLAMA_WIZARD_HOME=folder / "home", **variables)
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=env) as process:
        try:
            deadline = time.monotonic() + HANG_SECONDS
            while not (match := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Server(process, int(match[1]), log)
        finally:
            process.kill()
    assert may_fail or not re.search("Traceback|A request failed", log.read_text()), log.read_text()


@contextmanager
def serving_provider(provider, key=None, **settings):
    """In this process, and on loopback whatever `host` says."""
    config = ServerConfig(**settings, api_key=key and "${env.UNREAD}")
    server = HttpServer(create_app(provider, "demo", key, config), drain_seconds=1)
    with open_port("127.0.0.1", 0) as port:
        thread = threading.Thread(target=server.run, args=([port],))
        running = Server(None, port.getsockname()[1], None)
        thread.start()
        try:
            yield running
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def serving_script(*turns, key=None):
    """Answers each request with the next turn's chunks, or exception. `server.provider` keeps the requests."""
    waiting = iter(turns)
    provider = Parrot(lambda request, sink: [sink(event) for event in next(waiting)])
    with serving_provider(provider, key) as server:
        server.provider = provider
        yield server


class Parrot:
    """The least that a provider can be. It repeats a prompt, or does with the sink what it is told."""

    info = ProviderInfo("acme/parrot", "a stand-in", UNKNOWN_LENGTH, True)

    def __init__(self, answer=None):
        self.requests, self.cancelled = [], []
        self._answer = answer or (lambda request, sink: sink(Chunk(str(request.prompt), finish_reason="stop")))

    def submit(self, request, sink):
        self.requests.append(request)
        self._answer(request, sink)
        return lambda: self.cancelled.append(request)

    def fault(self):
        return None
