"""The slow tests run the real server, from NVIDIA's wheel. That wheel needs an older numpy, so it is only unpacked."""

import os
import platform
import queue
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from google.protobuf import text_format
from tritonclient import grpc
from tritonclient.grpc import model_config_pb2

from llama_wizard.distributions.triton.tensors import INPUTS
from llama_wizard.distributions.yaml_file import read_distribution
from llama_wizard.server.triton.routes import GenerateBody
from support.cli import environment, llama
from support.models import SMOL
from support.processes import download_wheel, free_port, wait_until, wait_until_gone
from support.serving import Server

NAME = "smollm2-135m-instruct"
FRANCE = {"text_input": "The capital of France is", "temperature": 0, "max_tokens": 8}


def test_the_repository_is_as_triton_wants_it(tiny_llama, tmp_path):
    output = tmp_path / "my models"
    llama("export", tiny_llama, "--format", "triton", "-o", output, "--max-batch-size", 4, "--api-key", "${env.KEY}")
    (model,) = output.iterdir()
    assert {path.name for path in model.iterdir()} == {"1", "config.pbtxt"}
    assert (model / "1/model.py").exists() and (model / "1/llama-wizard/pyproject.toml").exists()
    config = text_format.Parse((model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    assert (config.name, config.backend, config.platform, config.max_batch_size) == (model.name, "python", "", 0)
    assert config.model_transaction_policy.decoupled and [group.count for group in config.instance_group] == [1]
    assert [each.name for each in config.input if not each.optional] == ["text_input"]
    types = {each.name: model_config_pb2.DataType.Name(each.data_type) for each in config.input}
    assert types.items() >= {"temperature": "TYPE_FP32", "max_tokens": "TYPE_INT32", "stream": "TYPE_BOOL"}.items()
    assert INPUTS.keys() - GenerateBody.model_fields.keys() == {"sampling_parameters"}
    saved = read_distribution(model / "1/distribution.yaml")
    assert (saved.provider.model, saved.provider.max_batch_size, saved.server.api_key) == (str(tiny_llama), 4, None)
    assert "exists already" in llama("export", tiny_llama, "--format", "triton", "-o", output, code=2).err


def test_only_the_bundled_engine_is_exported(tiny_llama, tmp_path):
    refused = llama("export", tiny_llama, "--format", "triton", "-o", tmp_path / "out", "--provider", "ray", code=2)
    assert "--provider reference" in refused.err and not (tmp_path / "out").exists()


def unpack(requirement, folder):
    with zipfile.ZipFile(download_wheel(requirement, folder)) as wheel:
        wheel.extractall(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol_folder):
    """The unpacked server, and the export."""
    is_suitable = sysconfig.get_config_var("Py_ENABLE_SHARED") and sys.version_info < (3, 13)
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not is_suitable:
        pytest.skip("This Triton needs Linux on x86-64, a shared libpython, and a Python that has numpy 1.")
    folder = tmp_path_factory.mktemp("triton")
    unpack("nvidia-pytriton==0.7.0", folder)
    root, stub = folder / "pytriton/tritonserver", "triton_python_backend_stub"
    shutil.copy(root / f"python_backend_stubs/{sysconfig.get_python_version()}" / stub, root / "backends/python")
    for program in (root / "bin/tritonserver", root / "backends/python" / stub):
        program.chmod(0o755)
    settings = ["--max-batch-size", 4, "--threads", 1, "--quantization", "none"]
    llama("export", SMOL, "--format", "triton", "-o", folder / "models", *settings)
    return folder


def launch(folder, python_folder, http_port=0, grpc_port=0):
    """Popen's arguments. Triton takes the first python3 on the PATH."""
    root = folder / "pytriton/tritonserver"
    command = [root / "bin/tritonserver", f"--model-repository={folder}/models", f"--backend-directory={root}/backends"]
    command += ["--http-address=127.0.0.1", f"--http-port={http_port or free_port()}", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port or free_port()}"]
    path = f"{python_folder}{os.pathsep}{os.environ['PATH']}"
    return {"args": command, "env": environment(PATH=path, LD_LIBRARY_PATH=sysconfig.get_config_var("LIBDIR"))}


@pytest.fixture(scope="module")
def triton(folder):
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    unpack("numpy==1.26.4", packages)
    (packages / "ours.pth").write_text("\n".join(p for p in sys.path if "site-packages" in p or "__editable__" in p))
    server, grpc_port = Server(None, free_port(), folder / "log"), free_port()
    call = launch(folder, folder / "venv/bin", server.port, grpc_port)

    def is_ready():
        assert server.process.poll() is None, server.log.read_text()[-8000:]
        with suppress(OSError):
            return server.fetch(f"/v2/models/{NAME}/ready")[0].status == 200

    with server.log.open("w") as log, subprocess.Popen(**call, stdout=log, stderr=log) as process:
        server.process, server.grpc_port = process, grpc_port
        try:
            wait_until(is_ready)
            yield server
        finally:
            family = [each.pid for each in psutil.Process(process.pid).children()] if process.poll() is None else []
            process.terminate()
    assert process.returncode == 0, server.log.read_text()[-8000:]
    wait_until_gone(family)


@pytest.mark.slow
def test_the_real_server_answers_and_streams(triton):
    route = f"/v2/models/{NAME}/generate"
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: triton.request(route, FRANCE), range(6)))
    status, whole = answers[0]
    assert status == 200 and whole["text_output"].startswith(" Paris") and whole["finish_reason"] == "length"
    assert answers == [(status, whole)] * 6
    pieces = triton.events(f"{route}_stream", FRANCE | {"parameters": {"stream": True, "return_log_probs": True}})
    assert len(pieces) > 4 and "".join(piece["text_output"] for piece in pieces) == whole["text_output"]
    assert pieces[-1]["cum_log_probs"] < pieces[0]["cum_log_probs"] < 0
    stopped = triton.request(route, FRANCE | {"stop": ["ris", "zz"], "exclude_input_in_output": False})[1]
    assert (stopped["text_output"], stopped["finish_reason"]) == ("The capital of France is Pa", "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": -1}, "0 or more"),
        ({"text_input": "word " * 5000}, "4096"),
        ({"sampling_parameters": '{"temprature": 1}'}, "temprature"),
        ({"parameters": {"temprature": 1}}, "temprature"),
        ({"sampling_parameters": '{"n": 2}'}, "one answer"),
    ],
)
def test_the_real_server_passes_on_a_refusal(triton, options, words):
    status, body = triton.request(f"/v2/models/{NAME}/generate", FRANCE | options)
    assert status == 400 and words in body["error"]


@pytest.mark.slow
def test_a_cancel_over_grpc_frees_the_engine(triton):
    values = {"text_input": np.array([b"Once"], object), "max_tokens": np.array([4000], np.int32)}
    values |= dict.fromkeys(("stream", "ignore_eos"), np.array([True]))
    inputs = [
        grpc.InferInput(name, [1], INPUTS[name].type.replace("STRING", "BYTES")).set_data_from_numpy(value)
        for name, value in values.items()
    ]
    results = queue.SimpleQueue()
    with closing(
        grpc.InferenceServerClient(f"127.0.0.1:{triton.grpc_port}", channel_args=[("grpc.enable_http_proxy", 0)])
    ) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer(NAME, inputs)
        assert results.get(timeout=60).as_numpy("text_output")[0]
        client.stop_stream(cancel_requests=True)
    (stub,) = psutil.Process(triton.process.pid).children()
    wait_until(lambda: stub.cpu_percent(0.3) < 10, 15)  # 4,000 tokens would take much longer


@pytest.mark.slow
@pytest.mark.skipif(np.__version__.startswith("1."), reason="This numpy suits it.")
def test_a_numpy_that_the_server_garbles_is_refused(folder):
    done = subprocess.run(**launch(folder, sysconfig.get_path("scripts")), capture_output=True, text=True, timeout=120)
    assert done.returncode and "pip install 'numpy<2'" in done.stderr
