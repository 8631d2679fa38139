import pytest

from llama_wizard.distributions.file.answers import from_answers, with_answers
from llama_wizard.errors import BadInputError


def read(**answers):
    return from_answers({"model": "acme/Tiny-1B", **answers})


@pytest.mark.parametrize("length", [4096, "4096", "4k", "4,096"])
def test_lengths_are_typed(length):
    assert read(max_seq_len=length).provider.max_seq_len == 4096


@pytest.mark.parametrize(("seed", "value"), [("0", 0), (0, 0), ("", None), ("None", None), ("null", None)])
def test_a_zero_seed_is_not_no_seed(seed, value):
    assert read(torch_seed=seed).provider.torch_seed == value


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("torch_seed", "abc", "torch_seed: 'abc' is not a whole number"),
        ("torch_seed", 2**64, f"Give at most {2**64 - 1}"),
        ("max_seq_len", "-5", "max_seq_len: -5 is too small. Give at least 2"),
        ("max_batch_size", "0", "max_batch_size: 0 is too small. Give at least 1"),
        ("max_batch_size", True, "is not a whole number"),
        ("port", "70000", "port: 70000 is too large. Give at most 65535"),
        ("name", "", "name: '' is not valid"),
        ("name", "../up", "is not a valid name"),
        ("device", "cdua", "Did you mean 'cuda'?"),
        ("environment", "conad", "Did you mean 'conda'?"),
        ("provider", "refrence", "Did you mean 'reference'?"),
        ("max_seq_length", 1, "Did you mean 'max_seq_len'?"),
        ("host", "localhost:80", "is not an address or a host name"),
        ("host", "0.0.0.0", "Set api_key"),
    ],
)
def test_a_bad_answer_names_its_cause(key, value, message):
    with pytest.raises(BadInputError) as caught:
        read(**{key: value})
    assert message in str(caught.value)


def test_a_key_is_only_ever_a_reference(monkeypatch):
    with pytest.raises(BadInputError, match="environment variable") as caught:
        read(api_key="sk-hush")
    assert "hush" not in str(caught.value)

    distribution = read(api_key="${env.TEST_KEY}")
    with pytest.raises(BadInputError, match="TEST_KEY, which is not set"):
        distribution.server.read_api_key()
    monkeypatch.setenv("TEST_KEY", "sk-hush")
    assert distribution.server.read_api_key() == "sk-hush"
    assert "hush" not in distribution.model_dump_json()


def test_the_name_follows_the_model():
    assert read().name == "tiny-1b"


def test_a_revision_stays_only_with_its_model():
    pinned = read(revision="v2")
    assert with_answers(pinned, {"model": "acme/Tiny-1B"}).provider.revision == "v2"
    assert with_answers(pinned, {"model": "acme/other"}).provider.revision is None


@pytest.mark.parametrize(("context", "length"), [(2048, 2048), (131072, 4096)])
def test_the_default_length_never_exceeds_the_context(context, length):
    assert read().provider.length_within(context) == length
