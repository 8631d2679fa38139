"""A real `llama serve` process on a free loopback port."""

import json
import re
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import openai

from support.cli import PROGRAM, environment


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    def client(self, api_key="unused"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=90, http_client=direct)

    def request(self, path, body=None, **headers):
        """The status and JSON, for what the client would never send."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=90)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())


@contextmanager
def serving(folder, *arguments, **variables):
    log = folder / "server.log"
    command = [*PROGRAM, "serve", *map(str, arguments), "--port", "0"]
    env = environment(LLAMA_WIZARD_HOME=folder / "home", **variables)
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=env) as process:
        try:
            deadline = time.monotonic() + 120
            while not (match := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Server(process, int(match[1]), log)
        finally:
            process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()
