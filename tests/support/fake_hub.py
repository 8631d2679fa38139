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


def hash_of(name, data):
    """As on the Hub, weights are kept in LFS and the rest in Git."""
    if name.endswith((".safetensors", ".bin", ".pth", ".gguf")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entry(name, data, claimed_size):
    size, digest = claimed_size or len(data), hash_of(name, data)
    if len(digest) == 40:
        return {"rfilename": name, "size": size, "blobId": digest}
    lfs = {"size": size, "sha256": digest, "pointerSize": 132}
    return {"rfilename": name, "size": size, "blobId": "1" * 40, "lfs": lfs}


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
        if statuses := hub.busy.get(f"{self.command} {parts[-1]}"):
            self._reply(statuses.pop(0), Retry_After=0)
        elif path == "/xet-token":
            self._reply(200, json.dumps({"accessToken": "none", "exp": 2**40, "casUrl": hub.xet_store}).encode())
        elif model not in hub.models:
            self._reply(404, X_Error_Code="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self._reply(404, X_Error_Code="RevisionNotFound")
        elif path.startswith("/api/"):
            files = [_entry(name, data, hub.claimed_size) for name, data in hub.models[model].items()]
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
            data, headers = files[name], {"X_Repo_Commit": COMMIT, "ETag": f'"{hash_of(name, files[name])}"'}
            if name in hub.xet_hashes:
                headers |= {"X_Xet_Hash": hub.xet_hashes[name], "X_Xet_Refresh_Route": f"{hub.url}/xet-token"}
            if self.command == "HEAD":
                self._reply(200, data, **headers)
                return
            hub.downloads.append(name)
            if hub.garbled.get(name):
                hub.garbled[name] -= 1
                data = data[::-1]
            first, _, last = self.headers.get("Range", "")[6:].partition("-") if hub.takes_ranges else ("", "", "")
            part = data[int(first or 0) : int(last) + 1 if last else None]
            if first:
                headers["Content_Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
            hub.sent_bytes += len(part)
            self._reply(206 if first else 200, part, **headers)


class FakeHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.gated, self.failing = {}, set(), set()
        self.requests, self.downloads = [], []
        self.claimed_size = None
        self.cache = folder / "hub"
        self.busy = {}  # statuses to answer with first, by a request's method and the last part of its path
        self.garbled = {}  # how many transfers of a file are to arrive wrong
        self.takes_ranges = True
        self.sent_bytes = 0
        self.xet_store, self.xet_hashes = None, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = hub_environment(self.url, folder)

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
