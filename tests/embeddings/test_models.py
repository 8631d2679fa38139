"""Real models through the real clients, with sentence-transformers as the reference."""

import json
import shutil
from contextlib import closing, contextmanager

import numpy as np
import openai
import pytest

from llama_wizard import hub
from llama_wizard.errors import BadInputError
from llama_wizard.providers.embeddings import Cancellation, EmbedRequest
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.registry import start_provider
from support.cli import environment, llama, spawn
from support.serving import serving_provider

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Llamas live in the Andes.", "Hi", " Größe, 東京 and 🦙\n", "Paris is the capital of France. " * 3]
LONG = "one more word " * 200


def started(model, **settings):
    return closing(start_provider(ReferenceConfig(model=str(model), device="cpu", threads=1, **settings)))


@contextmanager
def served(model):
    with started(model) as provider, serving_provider(provider) as server:
        yield server


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), theirs, atol=2e-5, rtol=1e-5)


def test_embeddings_equal_the_reference():
    import ollama
    from sentence_transformers import SentenceTransformer

    with served(EMBEDDER) as server:
        reference = SentenceTransformer(str(hub.fetch(EMBEDDER)), device="cpu")
        expected = reference.encode(TEXTS)

        def embed(inputs, **options):
            return [each.embedding for each in client.embeddings.create(model=EMBEDDER, input=inputs, **options).data]

        client = server.client()
        assert_close(embed(TEXTS), expected)  # the client asks for base64
        assert_close(embed(TEXTS[0], encoding_format="float"), expected[:1])
        ids = reference.tokenizer(TEXTS)["input_ids"]
        assert_close(embed(ids), expected)
        assert client.embeddings.create(model=EMBEDDER, input=ids[0]).usage.prompt_tokens == len(ids[0])
        assert_close(embed(TEXTS, dimensions=32), reference.encode(TEXTS, truncate_dim=32, normalize_embeddings=True))
        for inputs, options, words in [
            (["Hi", LONG], {}, "length is 256 tokens, and input 1 has 602"),
            (LONG * 50, {}, "characters"),
            ([40_000], {}, "token ids from 0 to 30521"),
            ("Hi", {"dimensions": 385}, "384 dimensions"),
            ("Hi", {"extra_body": {"prompt_name": "poem"}}, "no prompt called"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                embed(inputs, **options)
        with pytest.raises(openai.BadRequestError, match="is an embedding model"):
            client.chat.completions.create(model=EMBEDDER, messages=[{"role": "user", "content": "Hi"}], stream=True)

        other = ollama.Client(server.url, trust_env=False)
        assert_close(other.embed(EMBEDDER, TEXTS).embeddings, expected)
        assert_close(other.embeddings(EMBEDDER, TEXTS[0]).embedding, expected[0])
        assert_close(other.embed(EMBEDDER, LONG * 50, truncate=True).embeddings, reference.encode([LONG]))
        assert other.show(EMBEDDER).capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="maximum context length"):
            other.embed(EMBEDDER, LONG)


def test_rerank_scores_equal_the_reference():
    from sentence_transformers import CrossEncoder

    query, documents = "Where do llamas live?", [*TEXTS, "", LONG]
    with served(RERANKER) as server:
        body = {"query": query, "documents": documents}
        assert server.request("/v1/rerank", body)[1]["error"]["code"] == "context_length_exceeded"
        results = server.request("/v1/rerank", body | {"truncate": True})[1]["results"]
        assert "is a rerank model" in server.request("/api/embed", {"input": "Hi"})[1]["error"]
    expected = CrossEncoder(str(hub.fetch(RERANKER)), device="cpu").rank(query, documents)
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    assert_close([each["relevance_score"] for each in results], [each["score"] for each in expected])


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Laid out as Qwen3-Embedding is, with a dense layer too."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    folder = tmp_path_factory.mktemp("decoder")
    tokenizer = AutoTokenizer.from_pretrained(hub.fetch(EMBEDDER), padding_side="left")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=2, head_dim=8, initializer_range=0.3, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ],
        "config_sentence_transformers.json": {"prompts": {"query": "Find a passage for: ", "document": ""}},
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_lasttoken": True},
        "2_Dense/config.json": {"in_features": 16, "out_features": 8, "activation_function": "torch.nn.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    dense = {"linear.weight": torch.randn(8, 16) / 4, "linear.bias": torch.randn(8) / 4}
    save_file(dense, folder / "2_Dense/model.safetensors")
    return folder


@pytest.mark.parametrize("mode", [None, "cls", "max", "mean_sqrt_len_tokens", "weightedmean"])
def test_a_decoder_has_its_own_pooling_layers_and_prompts(decoder, tmp_path, mode):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(decoder, tmp_path / "model")
    if mode:
        pooling = {"embedding_dimension": 16, "pooling_mode": mode, "include_prompt": False}
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    reference = SentenceTransformer(str(folder), device="cpu")
    with started(folder) as provider:
        for name in (None, "query"):
            ours = provider.embed(EmbedRequest(TEXTS, prompt_name=name), Cancellation())
            assert_close(ours.vectors, reference.encode(TEXTS, prompt_name=name))


def test_what_would_change_the_vectors_is_refused(decoder, tmp_path):
    with pytest.raises(BadInputError, match="draft_model"):
        started(decoder, draft_model=str(decoder))
    folder = shutil.copytree(decoder, tmp_path / "model")
    (folder / "modules.json").write_text((decoder / "modules.json").read_text().replace("models.Dense", "models.LSTM"))
    with pytest.raises(BadInputError, match="LSTM"):
        started(folder)


def test_it_is_a_distribution_like_any_other(decoder, tmp_path):
    llama("pull", EMBEDDER)
    plan = json.loads(llama("plan", EMBEDDER, "--json").out)
    assert (plan["task"], plan["max_seq_len"], plan["fits"]) == ("embed", 256, True)
    assert plan["need"]["weights_bytes"] == pytest.approx(22.7e6 * 4, rel=0.01)
    llama("plan", RERANKER, "--hardware", "cpu:100mb", code=3)
    assert "512 tokens" in llama("plan", RERANKER, "--max-seq-len", "513", code=2).err
    file = tmp_path / "vectors.yaml"
    file.write_text(json.dumps({"name": "vectors", "provider": {"type": "reference", "model": str(decoder)}}))
    installed = llama("install", file)
    assert "The model can embed" in installed.out + installed.err
    assert "is an embedding model" in llama("run", "vectors", "Hi", code=2).err
    llama("doctor", "vectors")
    wizard = llama("setup", "ranks", "--model", RERANKER, "--environment", "current", "--yes", stdin="\n" * 8)
    assert "The model can rerank" in wizard.out + wizard.err


def test_it_is_planned_before_it_is_downloaded(tmp_path):
    cache = environment(HF_HUB_CACHE=tmp_path / "hub")
    need = json.loads(spawn("plan", EMBEDDER, "--json", env=cache).out)["need"]
    assert need["weights_bytes"] == need["download_bytes"] == pytest.approx(22.7e6 * 4, rel=0.01)
    assert not list(tmp_path.rglob("*.safetensors"))
