import pytest

from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.reference.text.infill import with_suffix_in_prompt

TOKENS = {"<|endoftext|>": 0, "<fim_prefix>": 1, "<fim_middle>": 2, "<fim_suffix>": 3, "<other>": 4}


def test_the_prefix_and_suffix_are_marked_and_the_files_end_stops_the_answer():
    request = with_suffix_in_prompt(Request("a = ", Sampling(stop_token_ids=(9,)), suffix="\nb"), TOKENS)
    assert (request.prompt, request.suffix) == ("<fim_prefix>a = <fim_suffix>\nb<fim_middle>", "")
    assert sorted(request.sampling.stop_token_ids) == [0, 1, 2, 3, 9]
    assert with_suffix_in_prompt(Request("a"), {}) == Request("a")


@pytest.mark.parametrize(
    ("asked", "tokens"),
    [
        (Request("a", suffix="b"), {"<fim_prefix>": 1}),
        (Request("a", echo=True, suffix="b"), TOKENS),
        (Request([Message("user", "a")], suffix="b"), TOKENS),
    ],
)
def test_a_suffix_is_never_dropped(asked, tokens):
    with pytest.raises(OptionError, match="suffix needs"):
        with_suffix_in_prompt(asked, tokens)
