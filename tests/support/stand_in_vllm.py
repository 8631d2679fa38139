"""A program in place of `vllm`. It takes only the pinned release's flags, and answers through our own engine.

STAND_IN_FOLDER gets a record of each start. A file there called `crash` makes it fail while it loads.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

# Each flag with its choices or type. A slow test holds them to vLLM's source.
SWITCHES = (
    "--headless",
    "--enable-lora",
    "--trust-remote-code",
    "--language-model-only",
    "--enable-prompt-tokens-details",
    "--disable-uvicorn-access-log",
)
CHOICES = {
    "--quantization": ("fp8_per_channel", "fp8_per_tensor", "fp8_per_block"),
    "--dtype": ("float32", "bfloat16", "float16"),
    "--kv-cache-dtype": ("auto", "float16", "bfloat16", "fp8"),
    "--distributed-executor-backend": ("mp",),
}
TYPES = {
    **dict.fromkeys(("--host", "--served-model-name", "--master-addr", "--device-ids"), str),
    **dict.fromkeys(("--port", "--seed", "--max-model-len", "--max-num-seqs", "--max-lora-rank"), int),
    **dict.fromkeys(("--tensor-parallel-size", "--pipeline-parallel-size"), int),
    **dict.fromkeys(("--nnodes", "--node-rank", "--master-port"), int),
    **dict.fromkeys(("--lora-modules", "--speculative-config"), json.loads),
    **dict.fromkeys(("--tokenizer", "--chat-template"), str),
    "--gpu-memory-utilization": float,
}


def parse(arguments):
    parser = argparse.ArgumentParser("vllm", allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for flag in SWITCHES:
        parser.add_argument(flag, action="store_true")
    for flag, choices in CHOICES.items():
        parser.add_argument(flag, choices=choices)
    for flag, kind in TYPES.items():
        parser.add_argument(flag, type=kind)
    return parser.parse_args(arguments)


def install(folder, monkeypatch, with_engine=False):
    program = folder / "bin" / "vllm"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}\nimport runpy\nrunpy.run_path({__file__!r}, run_name='__main__')\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_FOLDER", str(folder))
    monkeypatch.setenv("STAND_IN_ENGINE", "1" if with_engine else "")


def starts(folder):
    record = folder / "starts.jsonl"
    return [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []


def _serve_engine(options, key):
    from llama_wizard.providers.reference.config import ReferenceConfig
    from llama_wizard.providers.registry import start_provider
    from llama_wizard.server import listener
    from llama_wizard.server.app import create_app
    from llama_wizard.server.config import ServerConfig

    sizes = {"max_seq_len": options.max_model_len, "max_batch_size": options.max_num_seqs}
    provider = start_provider(ReferenceConfig(model=options.model, threads=1, device="cpu", **sizes))
    provider.info = replace(provider.info, model=options.served_model_name)
    app = create_app(provider, "vllm", key, ServerConfig(api_key="${env.VLLM_API_KEY}"))
    listener.serve(app, listener.open_port(options.host, options.port))


def _serve_script(options, key):
    """Without the engine, which takes seconds to import. A prompt of `die` kills it in the middle of an answer."""
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def _is_allowed(self):
            allowed = self.path == "/health" or self.headers["Authorization"] == f"Bearer {key}"
            self.send_response(200 if allowed else 401)
            self.end_headers()
            return allowed

        def do_GET(self):
            if self._is_allowed() and self.path == "/v1/models":
                self.wfile.write(json.dumps({"data": [{"id": options.served_model_name, "owned_by": "vllm"}]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not self._is_allowed():
                return
            if body.get("prompt") == [10**6]:  # vLLM's engine checks a request only once the stream has begun
                error = {"message": "Token id 1000000 is out of vocabulary", "code": 400}
                self.wfile.write(f"data: {json.dumps({'error': error})}\n\n".encode())
            else:
                for choice in ({"text": "Paris"}, {"finish_reason": "stop"}):
                    self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                    if body.get("prompt") == "die":
                        os._exit(7)

    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()


def main():
    options, folder, key = parse(sys.argv[1:]), Path(os.environ["STAND_IN_FOLDER"]), os.environ["VLLM_API_KEY"]
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])  # as one that is stuck on its GPU
    variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
    with (folder / "starts.jsonl").open("a") as record:
        print(json.dumps({"pids": [os.getpid(), worker.pid], "argv": sys.argv, "variables": variables}), file=record)
    print(f"Loading, with the key {key}")
    if (folder / "crash").exists():
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    if options.headless:
        worker.wait()
    (_serve_engine if os.environ["STAND_IN_ENGINE"] else _serve_script)(options, key)


if __name__ == "__main__":
    main()
