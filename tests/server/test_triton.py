import json

import pytest

from support.models import SMOL

MODEL = f"/v2/models/{SMOL}"
DAYS = "Sunday, Monday, Tuesday, Wednesday,"


def generate(server, **options):
    status, answer = server.request(f"{MODEL}/generate", {"text_input": DAYS, "max_tokens": 3, **options})
    assert status == 200, answer
    return answer


@pytest.mark.parametrize("path", ["/v2/health/live", "/v2/health/ready", f"{MODEL}/ready", f"{MODEL}/versions/1/ready"])
def test_health(server, path):
    assert server.request(path) == (200, None)


@pytest.mark.parametrize(
    "options",
    [
        {"parameters": {"temperature": 0, "stream": False}},
        {"top_k": 1, "top_p": 0, "bad_words": "", "stop_words": [""], "pad_id": 2, "end_id": 2, "random_seed": 1},
        {"sampling_parameters": json.dumps({"temperature": 0})},
    ],
)
def test_options_are_taken_as_each_back_end_takes_them(server, options):
    expected = {"id": "42", "model_name": SMOL, "model_version": "1", "text_output": " Thursday, Friday"}
    assert generate(server, id="42", **options) == expected


def test_a_stream_joins_to_the_whole_with_its_log_probabilities(server):
    options = {"temperature": 0, "return_log_probs": True, "exclude_input_in_output": False, "stop_words": ["Fri"]}
    whole = generate(server, **options)
    pieces = server.events(f"{MODEL}/versions/1/generate_stream", {"text_input": DAYS, **options})
    assert "".join(piece["text_output"] for piece in pieces) == whole["text_output"] == f"{DAYS} Thursday, "
    assert pieces[-1]["cum_log_probs"] == pytest.approx(whole["cum_log_probs"], abs=0.01)
    assert whole["cum_log_probs"] == pytest.approx(sum(whole["output_log_probs"])) and whole["cum_log_probs"] < 0


def test_several_beams_come_as_lists(server):
    answer = generate(server, beam_width=2, num_return_sequences=2, len_penalty=0, return_log_probs=True)
    assert answer["text_output"][0] == " Thursday, Friday" != answer["text_output"][1]
    assert answer["cum_log_probs"][0] > answer["cum_log_probs"][1]


@pytest.mark.parametrize(
    ("path", "body", "status", "reason"),
    [
        ("/v2/models/other/generate", {"text_input": "a"}, 404, SMOL),
        (f"{MODEL}/versions/2/ready", None, 404, "versions/2"),
        (f"{MODEL}/generate", {}, 400, "text_input"),
        (f"{MODEL}/generate", {"text_input": "a", "parameters": 5}, 400, "parameters must be an object"),
        (f"{MODEL}/generate_stream", {"text_input": "a", "parameters": {"lora_task_id": 1}}, 400, "lora_task_id"),
    ],
)
def test_an_error_is_one_string(server, path, body, status, reason):
    answered, content = server.request(path, body)
    assert answered == status and reason in content["error"] and isinstance(content["error"], str)
