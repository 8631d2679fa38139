"""What the server and the chat count on, from every provider. The tests of a provider run in order: it closes last."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError, ContextLengthError, UserError
from llama_wizard.generation import Chunk, Message, Request, Sampling
from llama_wizard.providers.protocol import Tokenizing, generate
from llama_wizard.providers.registry import PROVIDERS, start_provider
from llama_wizard.server.order import join_chunks
from support import stand_in_vllm
from support.serving import serving_provider

LENGTH = 500
KINDS = ["reference", "remote", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("ray", "vllm"))]


def start(**answers):
    return closing(start_provider(from_answers(answers).provider))


def greedy(prompt, tokens=12, **options):
    return Request(prompt, Sampling(temperature=0, max_tokens=tokens, ignore_eos=True, **options))


def answer(provider, request):
    return join_chunks(list(generate(provider, request)))


@pytest.fixture(scope="module")
def settings(tiny_llama):
    return {"model": str(tiny_llama), "max_seq_len": LENGTH, "max_batch_size": 8}


@pytest.fixture(scope="module")
def engine(settings):
    """The source of the right answers."""
    with start(**settings, threads=1, device="cpu") as started:
        yield started


@pytest.fixture(scope="module", params=KINDS)
def provider(request, settings, engine, tmp_path_factory):
    with ExitStack() as stack:
        answers = {**settings, "threads": 1, "device": "cpu"}
        if request.param == "remote":
            port = stack.enter_context(serving_provider(engine)).port
            answers = {"model": settings["model"], "base_url": f"127.0.0.1:{port}"}
        elif request.param == "ray":
            request.getfixturevalue("ray_folder")
        elif request.param == "vllm":
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            stand_in_vllm.install(tmp_path_factory.mktemp("vllm"), patch, with_engine=True)
            answers = settings
        yield stack.enter_context(start(provider=request.param, **answers))


def test_every_provider_is_held_to_it():
    assert {getattr(kind, "values", [kind])[0] for kind in KINDS} == set(PROVIDERS)


def test_describes_itself(provider, settings):
    info = provider.info
    assert (info.model, info.max_seq_len, info.max_batch_size) == (settings["model"], LENGTH, 8)
    assert info.has_chat_template and len(info.summary.splitlines()) == 1
    assert provider.fault() is None


@pytest.mark.parametrize("prompt", ["Hello", [5, 6, 7], [Message("user", "Hé 🦙")]], ids=["text", "ids", "chat"])
def test_gives_the_engines_answer_and_ends_once(provider, engine, prompt):
    *pieces, last = chunks = list(generate(provider, greedy(prompt)))
    expected = answer(engine, greedy(prompt))
    assert join_chunks(chunks).text == expected.text != ""
    assert pieces and not any(piece.finish_reason or piece.usage for piece in pieces)
    assert last.finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (expected.usage.prompt_tokens, 12)


def test_options_reach_the_model(provider, engine):
    request = Request("Hello", Sampling(temperature=1.5, top_k=20, seed=3, max_tokens=10, ignore_eos=True, logprobs=1))
    found, expected = answer(provider, request), answer(engine, request)
    assert found.text == expected.text != answer(engine, greedy("Hello", 10)).text
    assert [s.logprob for s in found.scores] == pytest.approx([s.logprob for s in expected.scores], abs=1e-3)


def test_answers_at_once_stay_apart(provider, engine):
    requests = [greedy(f"Prompt {number}", 6 + number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        texts = [each.text for each in pool.map(lambda request: answer(provider, request), requests)]
    assert texts == [answer(engine, request).text for request in requests]


@pytest.mark.parametrize(
    ("prompt", "error"), [("x" * 2 * LENGTH, ContextLengthError), ([10**6], BadInputError)], ids=["long", "id"]
)
def test_a_bad_request_keeps_its_type_and_harms_no_other(provider, prompt, error):
    with pytest.raises(error):
        answer(provider, greedy(prompt))
    assert answer(provider, greedy("Hello")).finish_reason == "length"


def test_cancelling_at_any_time_is_harmless(provider):
    provider.submit(greedy("Hello", 400), lambda event: None)()
    events = queue.SimpleQueue()
    cancel = provider.submit(greedy("Hello", 400), events.put)
    assert isinstance(events.get(timeout=60), Chunk)
    cancel()
    assert answer(provider, greedy("Hello")).finish_reason == "length"
    cancel()


def test_a_tokenizer_is_the_models(provider, engine):
    assert isinstance(provider, Tokenizing) == (
        not provider.info.summary.startswith(("Forwarding", "Running under vLLM"))
    )
    if isinstance(provider, Tokenizing):
        assert provider.tokenize(Request("Hé")) == engine.tokenize(Request("Hé"))
        assert provider.detokenize(provider.tokenize(Request("Hé"), False)) == "Hé"
        with pytest.raises(BadInputError):
            provider.detokenize([10**6])


def test_closing_leaves_nobody_waiting(provider):
    sinks = [queue.SimpleQueue() for _ in range(12)]
    for sink in sinks:
        provider.submit(greedy("Hello", 400), sink.put)
    provider.close()
    for sink in sinks:
        while isinstance(event := sink.get(timeout=60), Chunk) and not event.finish_reason:
            pass
        assert isinstance(event, Chunk | UserError)
