"""Filling in the middle: the prompt that makes a code model write what belongs between a prefix and a suffix."""

from collections.abc import Mapping
from dataclasses import replace

from llama_wizard.errors import OptionError
from llama_wizard.generation import Request

# The tokens that come before the prefix, before the suffix and before the answer.
_MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# A middle ends as a file did in training, which a chat model's own end tokens may not cover.
_FILE_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)


def infill_marks(added_tokens: Mapping[str, int], named: tuple[str, ...] = ()) -> tuple[str, ...] | None:
    """None if the model has no tokens for filling in the middle. `named` are those that its own files name."""
    return next((marks for marks in (named, *_MARKS) if marks and all(mark in added_tokens for mark in marks)), None)


def with_suffix_in_prompt(
    request: Request, added_tokens: Mapping[str, int], named: tuple[str, ...] | None = None
) -> Request:
    """The plain text completion that answers a request with a `suffix`. Any other request is returned as it is."""
    if not request.suffix:
        return request
    if not isinstance(request.prompt, str) or request.echo:
        raise OptionError("suffix", "suffix needs a prompt of text, and can't be used with echo.", "Leave it out.")
    if not (marks := infill_marks(added_tokens, named or ())):
        problem = "suffix needs a model with tokens for filling in the middle, and this one has none that we know."
        raise OptionError("suffix", problem, "Leave it out, or use a code model such as Qwen2.5-Coder.")
    before_prefix, before_suffix, before_answer = marks
    prompt = f"{before_prefix}{request.prompt}{before_suffix}{request.suffix}{before_answer}"
    sampling = request.sampling
    if not sampling.ignore_eos:
        ends = [added_tokens[mark] for mark in (*marks, *_FILE_ENDS) if mark in added_tokens]
        sampling = replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *ends))
    return replace(request, prompt=prompt, suffix="", sampling=sampling)
