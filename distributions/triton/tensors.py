"""The exported model's inputs and outputs. Their names are those of our own server's Triton routes."""

from dataclasses import dataclass

SETTINGS_FILE = "distribution.yaml"


@dataclass(frozen=True)
class Tensor:
    type: str  # as config.pbtxt has it, after TYPE_
    is_list: bool = False


INPUTS = {
    "text_input": Tensor("STRING"),
    **dict.fromkeys(("stream", "ignore_eos", "exclude_input_in_output", "return_log_probs"), Tensor("BOOL")),
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "beam_width"), Tensor("INT32")),
    **dict.fromkeys(("temperature", "top_p", "min_p", "length_penalty"), Tensor("FP32")),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), Tensor("FP32")),
    "seed": Tensor("UINT64"),
    **dict.fromkeys(("stop", "bad_words"), Tensor("STRING", is_list=True)),
    "stop_token_ids": Tensor("INT32", is_list=True),
    "sampling_parameters": Tensor("STRING"),  # any option, in a JSON object
}
OUTPUTS = {
    "text_output": Tensor("STRING"),
    "finish_reason": Tensor("STRING"),
    "cum_log_probs": Tensor("FP32"),
    "output_log_probs": Tensor("FP32", is_list=True),
}
