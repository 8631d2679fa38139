"""A stand-in for PyPI and for PyTorch's index on loopback, with wheels that hold next to nothing.

As on the real one, /whl/torch/ lists every build, /whl/BUILD/ is an index for one, and an unknown name gets 403.
"""

import io
import os
import threading
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from llama_wizard.installation.torch_builds import INDEX_VARIABLE


def wheel(name, version, requires=(), tag="py3-none-any", files=None):
    """Its file name and its bytes."""
    stem, content = f"{name.replace('-', '_')}-{version}", io.BytesIO()
    header = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = (files or {}) | {
        f"{stem}.dist-info/METADATA": "\n".join([*header, *(f"Requires-Dist: {line}" for line in requires), ""]),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(f"{stem}.dist-info/RECORD", "".join(f"{path},,\n" for path in files))
    return f"{stem}-{tag}.whl", content.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path)
        links = (f'<a href="/files/{quote(name)}">{name}</a><br/>' for name in self.server.pages.get(path, ()))
        page = f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>".encode()
        body = page if path in self.server.pages else self.server.files.get(path.removeprefix("/files/"))
        self.send_response(200 if body else 403 if path.startswith("/whl/") else 404)
        self.send_header("Content-Type", "text/html" if body is page else "application/octet-stream")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class PackageIndex(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.files = defaultdict(list), {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, name, version, requires=(), build=None, **options):
        """On PyPI, or with `build`, on PyTorch's index."""
        file, self.files[file] = wheel(name, version, requires, **options)
        for folder in (f"whl/{build}", "whl") if build else ("simple",):
            self.pages[f"/{folder}/{name}/"].append(file)

    def become_the_only_index(self, monkeypatch):
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "UV_NO_CONFIG": "1", "UV_NO_CACHE": "1"}
        settings |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), f"{self.url}/simple")
        settings |= {INDEX_VARIABLE: f"{self.url}/whl", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "no_proxy": "127.0.0.1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
