"""A distribution's `defaults`, and the sizes that it leaves open."""

import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.file.answers import from_answers, with_answers
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.defaults import Defaults, with_defaults
from llama_wizard.providers.protocol import Batching, Tokenizing
from llama_wizard.providers.reference.planner.machines import read_hardware
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.providers.registry import start_provider
from llama_wizard.wizard.actions.sizing import sized
from support.cli import llama
from support.distributions import remote_file

HI = Message("user", "Hi")


def test_a_requests_own_values_come_first():
    defaults = Defaults(system="Be brief.", temperature=0.2, top_k="4k", stop="END", max_tokens=5)
    filled = defaults.apply(Request([HI], Sampling(temperature=0)))
    assert filled.prompt == [Message("system", "Be brief."), HI]
    assert filled.sampling == Sampling(temperature=0, top_k=4096, stop=("END",), max_tokens=5)
    for prompt in ("Hi", [1, 2], [Message("system", ""), HI]):
        assert defaults.apply(Request(prompt)).prompt == prompt
    own = defaults.apply(Request("Hi", Sampling(stop=("x",), min_tokens=9))).sampling
    assert (own.stop, own.max_tokens) == (("x",), 9)


def test_defaults_are_saved_outlive_flags_and_reach_the_model(tmp_path, upstream):
    file = remote_file(tmp_path, upstream)
    assert "defaults" not in llama("validate", file).out
    plain = file.read_text()
    file.write_text(plain + "defaults:\n  top_p: 7\n")
    assert "It must be from 0 to 1" in llama("validate", file, code=2).err
    file.write_text(plain + "defaults:\n  system: |\n    Be brief.\n    Be kind.\n  Temperature: 0\n")
    llama("install", file, "--no-download", "--port", 1)
    assert store.load("demo").model_dump()["defaults"] == {"system": "Be brief.\nBe kind.\n", "temperature": 0}
    llama("run", "demo", "Hi")
    llama("run", "demo", "Hi", "--system", "Mine.", "--temperature", 1)
    sent = [(body["messages"][0]["content"], body["temperature"]) for body in upstream.bodies[-2:]]
    assert sent == [("Be brief.\nBe kind.\n", 0), ("Mine.", 1)]


def test_a_count_of_tokens_includes_the_default_system_prompt(tiny_llama):
    inner = start_provider(from_answers({"model": str(tiny_llama)}).provider)
    provider = with_defaults(inner, Defaults(system="Be brief."))
    try:
        assert isinstance(provider, Tokenizing) and isinstance(provider, Batching)
        assert provider.tokenize(Request([HI])) == inner.tokenize(Request([Message("system", "Be brief."), HI]))
    finally:
        provider.close()


@pytest.mark.parametrize(
    ("hardware", "given", "serves", "expected"),
    [
        ("cpu:64gb", {}, False, (32768, 1, None)),
        ("cpu:64gb", {}, True, (32768, 4, 32768)),
        ("cpu:15gb", {}, True, (16384, 4, 16384)),
        ("cpu:4gb", {}, True, (None, 1, None)),
        ("cpu:64gb", {"max_seq_len": 2048}, True, (2048, 4, 8192)),
        ("cpu:64gb", {"max_seq_len": 65536}, True, (65536, 4, 65536)),
        ("cpu:64gb", {"max_batch_size": 1}, True, (32768, 1, None)),
        ("cpu:64gb", {"max_batch_size": "Auto"}, True, (32768, 4, 32768)),
        ("cpu:64gb", {"kv_cache_tokens": 10000}, True, (10000, 4, 10000)),
    ],
)
def test_open_sizes_follow_the_machine_and_given_ones_stay(hardware, given, serves, expected):
    store.save(from_answers({"name": "demo", "model": "llama3.1:8b", **given}))
    distribution = with_answers(store.load("demo"), {"port": 1})  # neither saving nor a flag may fix a size
    config = sized(distribution, serves, Planner(read_hardware(hardware))).provider
    assert (config.max_seq_len, config.max_batch_size, config.kv_cache_tokens) == expected
