"""A scripted server with OpenAI's API, on a free loopback port. It keeps what it was sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "tiny:latest"


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _start(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        if content is not None:
            self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        upstream = self.server
        upstream.keys.append(self.headers["Authorization"])
        if self.path.endswith("/v1/models"):
            self._start(200, {"data": upstream.cards})
        else:
            self._start(*((200, {"version": "1"}) if upstream.is_ollama else (404, {})))

    def do_POST(self):
        upstream = self.server
        upstream.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if upstream.refusal and upstream.refuses(upstream.bodies[-1]):
            self._start(*upstream.refusal)
            return
        self._start(200)
        for event in upstream.events:
            if callable(event):
                event(self)
            else:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


class Upstream(ThreadingHTTPServer):
    """An event that is a function is called in its turn, with the request's handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.cards = [{"id": MODEL, "owned_by": "someone"}]
        self.is_ollama, self.refusal = False, None
        self.refuses = lambda body: True
        self.keys, self.bodies = [], []
        usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
        self.events = [delta(content="Par"), delta(content="is"), delta("stop"), usage]
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
