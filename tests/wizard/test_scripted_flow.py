"""What only a person at a terminal is asked, with a script in the keyboard's place."""

import pytest
from rich.text import Text

from llama_wizard.distributions import store
from llama_wizard.distributions.file.answers import from_answers, to_answers
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.planner.machines import read_hardware
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.wizard.prompting.options import Frame
from llama_wizard.wizard.setup import shelf
from llama_wizard.wizard.setup.advice import Advisor
from llama_wizard.wizard.setup.choices import choices_for
from llama_wizard.wizard.setup.ending import Ending
from llama_wizard.wizard.setup.flow import run_wizard
from llama_wizard.wizard.setup.switches import Switches


class Script:
    interactive = True

    def __init__(self, steps):
        self.steps = list(steps)
        self.last_screen = ""

    def _reply(self, question, *arguments):
        if len(self.steps) == 1 and isinstance(arguments[-1], Frame):
            self.last_screen = Text.from_ansi("\n".join(arguments[-1].draw("", 200, 50))).plain
        expected, reply = self.steps.pop(0)
        assert expected in question
        if reply is KeyboardInterrupt:
            raise reply
        return reply

    text = choose = confirm = _reply


def follow(*steps, name="demo", **flags):
    script = Script(steps)
    run_wizard(script, name, flags, Switches(download=False))
    assert script.steps == []
    return script.last_screen


def five_answers(model, quantization=""):
    return [
        ("model", str(model)),
        ("quantization", quantization),
        ("max_seq_len", ""),
        ("batch", ""),
        ("environment", ""),
    ]


def new_set_up(model, quantization=""):
    return [("purpose", ""), *five_answers(model, quantization)]


@pytest.mark.parametrize("answered", range(1, 7))
def test_an_interruption_anywhere_loses_no_answer(tiny_llama, answered):
    steps = [*new_set_up(tiny_llama, "int4"), ("Save", "save")]
    with pytest.raises(KeyboardInterrupt):
        follow(*steps[:answered], ("", KeyboardInterrupt))
    follow(("Resume", True), *steps[answered:], name=None)
    config = store.load("demo").provider
    assert (config.model, config.quantization.type) == (str(tiny_llama), "int4")


def test_declining_to_resume_starts_afresh(tiny_llama, tiny_neox, home):
    with pytest.raises(KeyboardInterrupt):
        follow(*new_set_up(tiny_llama, "int4"), ("Save", KeyboardInterrupt))
    follow(("Resume", False), *new_set_up(tiny_neox), ("Save", "save"))
    assert store.load("demo").provider.quantization.type == "fp8"
    assert list((home / "unfinished").iterdir()) == []


def test_damaged_unfinished_answers_are_passed_over(tiny_llama, home):
    (home / "unfinished").mkdir(parents=True)
    (home / "unfinished" / "demo.json").write_text('{"subject": "demo", "answ')
    follow(*new_set_up(tiny_llama), ("Save", "save"))
    assert store.names() == ["demo"]


def test_another_distribution_is_replaced_only_with_consent(tiny_llama, tiny_neox):
    follow(*new_set_up(tiny_llama), ("Save", "save"))
    taken = [("Save", "name"), ("name", "demo"), ("Save", "save"), ("demo exists", False)]
    follow(*new_set_up(tiny_neox), *taken, ("Save", "name"), ("name", "neox"), ("Save", "save"), name=None)
    assert [store.load(name).provider.model for name in ("demo", "neox")] == [str(tiny_llama), str(tiny_neox)]


def test_a_smaller_model_lowers_the_length_and_says_so(smol_folder, tiny_llama):
    screen = follow(*new_set_up(smol_folder), ("Save", "model"), ("model", str(tiny_llama)), ("Save", "save"))
    assert store.load("demo").provider.max_seq_len == 512
    assert "max_seq_len is now 512" in screen


def test_going_back_stops_at_the_first_question_and_cancels_a_change_at_the_review(tiny_llama):
    first, second, *rest = five_answers(tiny_llama, "int4")
    steps = [
        ("purpose", "<"),
        ("purpose", ""),
        ("model", "<"),
        ("purpose", ""),
        first,
        ("quantization", "<"),
        ("model", ""),
        second,
        *rest,
    ]
    follow(*steps, ("Save", "quantization"), ("quantization", "<"), ("Save", "save"))
    assert store.load("demo").provider.quantization.type == "int4"


REMOTE = [("base_url", "remote.invalid:9"), ("model", "their:model"), ("provider_api_key", "${env.KEY}")]


def test_a_remote_provider_has_questions_of_its_own(tiny_llama, capsys):
    follow(*REMOTE, ("Save", "save"), provider="remote")
    command = "--base-url http://remote.invalid:9/v1 --model their:model --provider-api-key '${env.KEY}'"
    assert f"llama setup demo {command} --provider remote --yes" in capsys.readouterr().err

    switch = [("Save", "provider"), ("provider", "reference")]
    follow(*[(key, "") for key, _ in REMOTE], *switch, *five_answers(tiny_llama), ("Save", "save"))
    assert store.load("demo").provider.model == str(tiny_llama)
    follow(*five_answers(""), ("Save", "provider"), ("provider", "remote"), *REMOTE, ("Save", "save"))
    assert store.load("demo").provider.base_url == "http://remote.invalid:9/v1"


def test_what_no_flag_can_say_is_repeated_from_the_file(tiny_llama, capsys):
    follow(*new_set_up(tiny_llama)[:-1], ("Save", "save"), environment="{type: venv, packages: [numpy]}")
    assert f"llama install {store.path_of('demo')} --no-download" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("hardware", "model"),
    [
        ("cpu:100mb", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("cpu:4gb", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("cpu:512gb", "Qwen/Qwen3-4B-Instruct-2507"),  # a larger one would be slow
        ("rtx4090", "Qwen/Qwen3.5-9B"),
        ("h100", "Qwen/Qwen3.8-27B"),
    ],
)
def test_the_recommendation_follows_the_machine(hardware, model):
    planner = Planner(read_hardware(hardware))
    assert shelf.recommended(planner, shelf.offers(planner)) == model


def test_a_quantization_that_is_unavailable_says_why(monkeypatch, tiny_llama):
    monkeypatch.setattr(library, "load_fault", lambda: "No compiler")
    options = choices_for(
        "quantization", "", from_answers({"model": str(tiny_llama), "device": "cpu"}), Advisor(), ""
    ).options
    reasons = {option.value: option.unavailable for option in options}
    assert "needs the C kernels" in reasons["fp8"] and reasons["none"] is None


def test_enter_keeps_every_advanced_answer(tiny_llama):
    follow(*new_set_up(tiny_llama), ("Save", "save"))
    before = store.load("demo")
    steps = [step for key in to_answers(before) for step in (("Save", "advanced"), ("Advanced", key), (key, ""))]
    follow(*five_answers(""), *steps, ("Save", "save"))
    assert store.load("demo") == before


def test_another_purpose_changes_the_defaults_but_not_a_choice_of_ones_own(tiny_llama):
    onward = [
        ("purpose", "team"),
        ("model", str(tiny_llama)),
        ("quantization", ""),
        ("max_seq_len", "99"),
        ("batch", ""),
    ]
    back = [(key, "<") for key in ("host", "batch", "max_seq_len", "quantization", "model")]
    follow(*onward, *back, ("purpose", "agent"), *five_answers(""), ("Save", "save"))
    config = store.load("demo").provider
    assert (config.model, config.max_seq_len) == (str(tiny_llama), 99)
    assert config.quantization.type == "int8" and not config.has_batch_size


def test_a_team_on_the_network_gets_a_key_and_a_second_set_up_its_own_port(tiny_llama):
    steps = [("purpose", "team"), *five_answers(tiny_llama)[:-1], ("host", "0.0.0.0"), ("environment", "")]
    follow(*steps, ("Save", "save"))
    follow(*steps, ("Save", "host"), ("host", "127.0.0.1"), ("Save", "save"), name="other")
    servers = [store.load(name).server for name in ("demo", "other")]
    assert [(each.port, each.key_variable) for each in servers] == [(8321, "LLAMA_API_KEY"), (8322, None)]


def test_a_search_refuses_a_model_that_makes_no_embeddings(tiny_llama):
    steps = [
        ("purpose", "search"),
        *five_answers(tiny_llama)[:-1],
        ("embeddings", str(tiny_llama)),
        ("embeddings", "none"),
    ]
    follow(*steps, ("environment", ""), ("Save", "save"))
    assert store.names() == ["demo"]


def test_a_use_that_fails_is_offered_again(tiny_llama, tmp_path, monkeypatch, capsys):
    """The stand-in for systemctl refuses, as the real one does with no login session."""
    for name in ("systemctl", "launchctl"):
        (tmp_path / name).write_text("#!/bin/sh\necho No bus >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    for variable in ("PATH", "HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    store.save(made := from_answers({"name": "demo", "model": str(tiny_llama), "port": 0}))
    script = Script([("What now", "boot"), ("What now", "connect"), ("Which tool", "<"), ("What now", "finish")])
    Ending(script, [made], generates=True).offer("chat")
    assert script.steps == [] and "No bus" in capsys.readouterr().err
