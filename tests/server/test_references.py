"""The unquantized server against transformers, directly and through lm-eval."""

import pytest
import torch

from support.engine import transformers_model
from support.models import SMOL
from support.serving import serving

pytestmark = pytest.mark.slow

QUIZ = [
    ("The capital of France is", ["Paris", "Rome", "a small cat"], 0),
    ("Two plus two equals", ["seven", "four", "4 000"], 1),
    ("Water freezes at zero degrees", ["Celsius", "below the café", "Kelvin"], 0),
    ("The opposite of hot is", ["warm", "cold", "猫"], 1),
    ("The largest planet is", ["Mars", "Earth", "Jupiter"], 2),
    ("Monday, Tuesday, Wednesday,", ["Thursday", "Sunday", "June"], 0),
    ("The square root of 289 is", ["13", "19", "17"], 2),
    ("The capital of Australia is", ["Sydney", "Canberra", "Perth"], 1),
]


@pytest.fixture(scope="module")
def exact(tmp_path_factory, smol_folder):
    flags = ("--quantization", "fp32", "--max-batch-size", 4, "--max-seq-len", 512, "--speculation", "none")
    with serving(tmp_path_factory.mktemp("exact"), SMOL, *flags, "--threads", 1) as running:
        yield running


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.3}, {"repetition_penalty": 1.3}),
        ({"beam_width": 4, "n": 4}, {"num_beams": 4, "num_return_sequences": 4}),
        ({"beam_width": 3, "length_penalty": 0.5}, {"num_beams": 3, "length_penalty": 0.5}),
    ],
)
def test_greedy_and_beam_answers_are_those_of_transformers(exact, smol_folder, ours, theirs):
    from transformers import AutoTokenizer

    messages, tokenizer = [{"role": "user", "content": "Where is Rome?"}], AutoTokenizer.from_pretrained(smol_folder)
    prompt = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids])
    rows = transformers_model(smol_folder).generate(prompt, do_sample=False, max_new_tokens=16, **theirs)
    _, answer = exact.request(
        "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 16, **ours}
    )
    expected = tokenizer.batch_decode(rows[:, prompt.shape[1] :], skip_special_tokens=True)
    assert [choice["message"]["content"] for choice in answer["choices"]] == expected


def test_a_seeded_answer_is_the_same_beside_other_requests(exact):
    def texts(prompts):
        body = {"prompt": prompts, "temperature": 1, "top_p": 0.95, "seed": 5, "max_tokens": 16}
        return [choice["text"] for choice in exact.request("/v1/completions", body)[1]["choices"]]

    prompts = [question for question, _, _ in QUIZ[:5]]
    assert texts(prompts) == [texts(prompt)[0] for prompt in prompts]


def test_lm_eval_scores_the_server_as_it_scores_transformers(exact, smol_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    documents = datasets.Dataset.from_list(
        [dict(zip(("question", "choices", "right"), row, strict=True)) for row in QUIZ]
    )
    common = {"custom_dataset": lambda **_: {"test": documents}, "test_split": "test", "doc_to_text": "{{question}}"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "right"}
    writing = {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[right]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }

    def evaluate(backend, **arguments):
        tasks = [{"task": "choosing", **common, **choosing}, {"task": "writing", **common, **writing}]
        manager = TaskManager(include_defaults=False)
        report = lm_eval.simple_evaluate(backend, arguments, tasks, batch_size=4, device="cpu", task_manager=manager)
        answers = {task: [s["filtered_resps"] for s in samples] for task, samples in report["samples"].items()}
        return report["results"], answers["writing"], [pair for row in answers["choosing"] for pair in row]

    url = f"http://127.0.0.1:{exact.port}/v1/completions"
    scores, texts, likelihoods = evaluate("local-completions", base_url=url, model=SMOL, tokenizer=str(smol_folder))
    their_scores, their_texts, their_likelihoods = evaluate("hf", pretrained=str(smol_folder), dtype="float32")
    assert (scores, texts) == (their_scores, their_texts)
    assert 0.5 <= scores["choosing"]["acc,none"] <= 1 and scores["writing"]["exact_match,none"] > 0
    assert [is_greedy for _, is_greedy in likelihoods] == [is_greedy for _, is_greedy in their_likelihoods]
    assert [total for total, _ in likelihoods] == pytest.approx([total for total, _ in their_likelihoods], abs=2e-3)
