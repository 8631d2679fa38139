"""The wizard's lists and defaults, for machines that are described rather than present."""

import re
from functools import partial
from pathlib import Path

import pytest

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.providers.reference.planner.machines import read_hardware
from llama_wizard.wizard.prompting.search import exact_matches, near_matches
from llama_wizard.wizard.setup import accuracy, advice, panel
from llama_wizard.wizard.setup.choices import choices_for
from llama_wizard.wizard.setup.proposals import KEYS, propose
from llama_wizard.wizard.setup.purposes import PURPOSES
from support.models import save_tiny_model


@pytest.fixture
def advisor_for(monkeypatch):
    def make(hardware):
        monkeypatch.setattr(advice, "this_machine", lambda: read_hardware(hardware))
        monkeypatch.setattr("llama_wizard.hub.cached_configs", dict)
        return advice.Advisor()

    return make


def listed(advisor, key, model):
    return choices_for(key, "", from_answers({"model": str(model)}), advisor, "")


def defaults(advisor, purpose, model=None):
    model = model or advisor.recommended(PURPOSES[purpose])
    proposals = propose(PURPOSES[purpose], partial(advisor.plan, from_answers({"model": model})), KEYS)
    return {"model": model} | {key: proposal.value for key, proposal in proposals.items()}


@pytest.mark.parametrize("hardware", ["cpu:3gb", "cpu:16gb", "t4", "rtx4090", "h100"])
def test_every_purposes_defaults_fit_with_room_to_spare(advisor_for, hardware):
    advisor = advisor_for(hardware)
    plans = {name: advisor.plan(from_answers(defaults(advisor, name))) for name in PURPOSES}
    assert all(plan.fits_within(0.9) and plan.tokens_per_second >= 8 for plan in plans.values())
    assert plans["agent"].limits.max_seq_len >= 32 * 1024 and plans["team"].limits.max_batch_size >= 4


def test_a_model_that_is_too_large_in_8_bits_defaults_to_int4(advisor_for):
    advisor = advisor_for("cpu:8gb")
    assert defaults(advisor, "chat", "qwen3:8b")["quantization"] == "int4"
    notes = {option.label: option.note for option in listed(advisor, "model", "qwen3:8b").options}
    assert notes["Qwen3-8B"] == "needs int4; reasoning, tools" and notes["Qwen3-32B"].startswith("too big")


def test_quantization_lists_the_few_that_differ(advisor_for):
    options = listed(advisor_for("cpu:64gb"), "quantization", "qwen3:8b").options
    usual = [option for option in options if not option.is_extra]
    assert [option.value for option in usual] == ["fp8", "int8", "int4", "none"]
    assert len({option.cells for option in usual}) == 4 and len(options) > 8


def test_a_quantized_model_stays_as_it_is_stored(advisor_for):
    advisor = advisor_for("h100")
    suggestions = listed(advisor, "quantization", "gpt-oss:20b")
    assert [option.value for option in suggestions.options if not option.is_extra] == ["auto"]
    assert "error" not in suggestions.headers and defaults(advisor, "agent", "gpt-oss:20b")["quantization"] == "auto"


def test_a_model_on_the_slow_path_says_so(tmp_path):
    folder = save_tiny_model(tmp_path / "old", "gpt2")
    [option] = [each for each in listed(advice.Advisor(), "model", folder).options if each.value == str(folder)]
    assert option.note == "slow path, on disk"


def test_the_panels_parts_add_up_to_the_plan(advisor_for):
    plan = advisor_for("rtx4090").plan(from_answers({"model": "qwen3:8b", "max_seq_len": "32k"}))
    (heading, bar), (_, legend), *others = panel.facts_of(plan)
    total, *parts = map(float, re.findall(r"([\d.]+)\sGiB(?! free)", bar.plain + legend.plain))
    assert heading == "GPU" and [name for name, _ in others] == ["Download", "Speed"]
    assert len(parts) == 3 and sum(parts) == pytest.approx(total, abs=0.2) == plan.fullest.total_bytes / 2**30


@pytest.mark.parametrize(
    ("typed", "found"),
    [("qwne 32b", "Qwen3-32B"), ("gema 31", "gemma-4-31B-it"), ("smolml3", "SmolLM3-3B"), ("qwen 33b", None)],
)
def test_a_search_forgives_a_typo_but_not_a_number(advisor_for, typed, found):
    options = listed(advisor_for("h100"), "model", "qwen3:8b").options
    assert not exact_matches(typed, options)
    assert next((option.label for option in near_matches(typed, options)), None) == found


def test_each_accuracy_figure_is_one_that_the_docs_measured():
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    header, _, *rows = re.findall(r"(?m)^\|(.*)\|$", page.partition("## Accuracy")[2].partition("\n## ")[0])
    columns = [name.strip().lower() for name in header.split("|")]
    table = {row.split("|")[0].strip(): dict(zip(columns, row.split("|"), strict=True)) for row in rows}
    assert {name: table[accuracy.MODEL][name].strip() for name in ("fp8", "int8", "int4")} == accuracy.MEAN_KL
    assert accuracy.MODEL in accuracy.FOOTNOTE
