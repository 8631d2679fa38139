"""As much of the Hugging Face Hub as downloading uses, on loopback."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.cli import environment

COMMIT = "c0ffee" + "0" * 34  # every model's, as happens when a repository is duplicated


def hub_environment(endpoint, folder):
    """Neither the real Hub, nor its cache, nor the user's token is within reach."""
    kept = {key: value for key, value in environment().items() if not key.startswith(("HF_", "HUGGING"))}
    return {**kept, "HF_ENDPOINT": endpoint, "HF_HOME": str(folder), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@contextmanager
def unreachable_hub(folder):
    with socket.socket() as held:  # bound but not listening, so it refuses and nothing else can take it
        held.bind(("127.0.0.1", 0))
        yield hub_environment(f"http://127.0.0.1:{held.getsockname()[1]}", folder)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        parts = path.removeprefix("/api/models").strip("/").split("/")
        model, revision = "/".join(parts[:2]), parts[3] if len(parts) > 3 else "main"
        if model not in hub.models:
            self._reply(404, X_Error_Code="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self._reply(404, X_Error_Code="RevisionNotFound")
        elif path.startswith("/api/"):
            files = [
                {"rfilename": name, "size": hub.claimed_size or len(data)} for name, data in hub.models[model].items()
            ]
            self._reply(200, json.dumps({"id": model, "sha": COMMIT, "siblings": files}).encode())
        elif model in hub.gated:
            self._reply(401, X_Error_Code="GatedRepo")
        else:
            self._send_file(hub.models[model], "/".join(parts[4:]))

    do_HEAD = do_GET

    def _send_file(self, files, name):
        hub = self.server
        if name not in files:
            self._reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        elif self.command == "GET" and name in hub.failing:
            self._reply(400)  # a 5xx would be retried for many seconds
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            self._reply(200, files[name], X_Repo_Commit=COMMIT, ETag=f'"{hashlib.sha256(files[name]).hexdigest()}"')


class FakeHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.gated, self.failing = {}, set(), set()
        self.requests, self.downloads = [], []
        self.claimed_size = None
        self.cache = folder / "hub"
        self.env = hub_environment(f"http://127.0.0.1:{self.server_port}", folder)

    def publish(self, model, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.models[model] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        return self.models[model]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
