"""A chat in an environment goes through our own server, and must lose nothing on the way."""

from contextlib import closing
from dataclasses import replace

import pytest

from llama_wizard.errors import ContextLengthError, OptionError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.registry import start_provider
from llama_wizard.providers.remote.connection import Endpoint
from llama_wizard.providers.remote.provider import Client
from support.serving import serving

pytestmark = pytest.mark.slow

CHAT = [Message("system", "Be brief."), Message("user", "Héllo 👋")]
GREEDY = Sampling(temperature=0, max_tokens=12)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
REQUESTS = [
    Request(CHAT, replace(GREEDY, logprobs=2, logit_bias={40: 3}, bad_words=("e",))),
    Request(CHAT, Sampling(seed=0, top_k=20, min_p=0.01, max_tokens=12, ignore_eos=True)),
    Request(CHAT, replace(GREEDY, max_tokens=40), json_schema=SCHEMA),
    Request("Once", replace(GREEDY, logprobs=1), echo=True),
    Request([0, 50, 60], Sampling(max_tokens=6, beam_width=3)),
]


def whole(provider, request):
    chunks = list(generate(provider, request))
    is_text = isinstance(request.prompt, str)  # the chat route leaves out the tokens that add no text
    scores = [score.logprob for chunk in chunks for score in chunk.scores if is_text or not score.hidden]
    usage = replace(chunks[-1].usage, cached_tokens=0)
    return "".join(chunk.text for chunk in chunks), chunks[-1].finish_reason, usage, scores


def test_answers_and_refusals_are_those_of_the_provider_itself(tiny_llama, tmp_path):
    config = ReferenceConfig(model=str(tiny_llama), speculation="none", device="cpu", max_batch_size=3)
    flags = ("--speculation", "none", "--max-batch-size", 3)
    with serving(tmp_path, tiny_llama, *flags) as server, closing(start_provider(config)) as direct:
        client = Client(Endpoint(f"http://127.0.0.1:{server.port}/v1"))
        assert client.info == direct.info
        for request in REQUESTS:
            assert whole(client, request) == whole(direct, request)
        with pytest.raises(ContextLengthError, match="512"):
            whole(client, Request([Message("user", "x" * 600)]))
        with pytest.raises(OptionError) as caught:
            whole(client, Request(CHAT, Sampling(stop_token_ids=(9999,))))
        assert caught.value.option == "stop_token_ids"
