"""The routes' own rules, over a stand-in model."""

import json
import threading
from array import array
from contextlib import closing

import pytest

from llama_wizard import encoder_files
from llama_wizard.errors import BadInputError
from llama_wizard.providers.embeddings import Cancellation, Embeddings, EmbedRequest, Relevance
from llama_wizard.providers.remote.connection import Endpoint
from llama_wizard.providers.remote.provider import Client
from support.cli import llama
from support.processes import HANG_SECONDS
from support.serving import Parrot, serving_provider


class Counter(Parrot):
    """Embeds a text as its length. The text "wait" blocks until it is cancelled."""

    def __init__(self, answer=None):
        super().__init__(answer)
        self.started, self.stopped = threading.Semaphore(0), threading.Semaphore(0)

    def embed(self, request, cancellation):
        self.requests.append(request)
        if request.inputs == ["wait"]:
            cancelled = threading.Event()
            cancellation.on_cancel(cancelled.set)
            self.started.release()
            if cancelled.wait(HANG_SECONDS):
                self.stopped.release()
        return Embeddings([array("f", [len(each), 4]) for each in request.inputs], 7)

    def rerank(self, request, cancellation):
        return Relevance([float(len(each)) for each in request.documents], 7)


@pytest.fixture(scope="module")
def server():
    with serving_provider(provider := Counter(), max_queue=0) as running:
        running.provider = provider
        yield running


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input.0"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents.0"),
    ],
)
def test_a_bad_body_names_its_field(server, path, body, param):
    status, reply = server.request(path, body)
    assert (status, reply["error"]["param"]) == (400, param)


def test_only_ollamas_newer_route_normalizes(server):
    assert server.request("/api/embed", {"input": "abc"})[1]["embeddings"] == [[0.6, 0.8]]
    assert server.request("/api/embeddings", {"prompt": "abc"})[1] == {"embedding": [3, 4]}
    assert server.request("/api/embed", {})[1]["embeddings"] == []


def test_a_full_queue_refuses_and_a_client_that_leaves_cancels(server):
    waiting = [server.send("/v1/embeddings", {"input": "wait"}) for _ in range(4)]
    assert all(server.provider.started.acquire(timeout=HANG_SECONDS) for _ in waiting)
    assert server.request("/v1/embeddings", {"input": "a"})[0] == 429
    for connection in waiting:
        connection.close()
    assert all(server.provider.stopped.acquire(timeout=HANG_SECONDS) for _ in waiting)
    assert server.request("/v1/embeddings", {"input": "a"})[0] == 200


def test_the_remote_provider_forwards_both(server):
    with closing(Client(Endpoint(f"{server.url}/v1"))) as client, serving_provider(client) as proxy:
        request = EmbedRequest(["abc", [1, 2]], dimensions=2, prompt_name="query", cut_at=9)
        assert client.embed(request, Cancellation()) == Embeddings([array("f", [3, 4]), array("f", [2, 4])], 7)
        assert server.provider.requests[-1] == request
        _, reply = proxy.request("/v1/rerank", {"query": "q", "documents": ["bb", "a", {"text": "ccc"}], "top_n": 2})
    assert reply["results"] == [
        {"index": 2, "relevance_score": 3, "document": {"text": "ccc"}},
        {"index": 0, "relevance_score": 2, "document": {"text": "bb"}},
    ]


def test_installing_a_remote_embedding_model_proves_it_by_embedding(tmp_path):
    def refuse(request, sink):
        raise BadInputError("It does not chat.")

    with serving_provider(provider := Counter(refuse)) as server:
        remote = {"type": "remote", "model": "acme/parrot", "base_url": f"{server.url}/v1"}
        (tmp_path / "far.yaml").write_text(json.dumps({"name": "far", "provider": remote}))
        result = llama("install", tmp_path / "far.yaml")
    assert "The model can embed" in result.out + result.err
    assert provider.requests[-1].inputs == ["Hi"]


def test_a_chat_model_says_that_it_does_not_embed():
    with serving_provider(Parrot()) as server:
        status, reply = server.request("/v1/embeddings", {"input": "a"})
    assert status == 400 and "generates text, so it can't embed" in reply["error"]["message"]


def test_a_download_takes_each_modules_settings_and_one_copy_of_its_weights():
    dense = ["2_Dense/config.json", "2_Dense/pytorch_model.bin", "2_Dense/model.safetensors"]
    listing = ["modules.json", "onnx/config.json", "1_Pooling/config.json", *dense]
    assert encoder_files.settings_names(listing) == ["1_Pooling/config.json", dense[0], "modules.json"]
    assert encoder_files.module_weight_names(listing) == [dense[2]]


@pytest.mark.parametrize("modules", ["{", "[1]", '[{"type": "Pooling", "path": "../other"}]'])
def test_a_damaged_list_of_modules_is_named(tmp_path, modules):
    (tmp_path / "modules.json").write_text(modules)
    with pytest.raises(BadInputError, match=r"modules\.json"):
        encoder_files.task_in(tmp_path)
