"""What only a person at a terminal is asked, with a script in the keyboard's place."""

import pytest

from llama_wizard.distributions import store
from llama_wizard.wizard.setup_flow import run_wizard


class Script:
    interactive = True

    def __init__(self, steps):
        self.steps = list(steps)

    def _reply(self, question, *_, **__):
        expected, reply = self.steps.pop(0)
        assert expected in question
        if reply is KeyboardInterrupt:
            raise reply
        return reply

    text = choose = confirm = _reply


def follow(*steps, name="demo"):
    script = Script(steps)
    run_wizard(script, name, {}, accept=False, resume=None, download=False)
    assert script.steps == []


def five_answers(model, quantization=""):
    return [
        ("model", str(model)),
        ("quantization", quantization),
        ("torch_seed", ""),
        ("max_seq_len", ""),
        ("batch", ""),
    ]


@pytest.mark.parametrize("answered", range(1, 6))
def test_an_interruption_anywhere_loses_no_answer(tiny_llama, answered):
    steps = [*five_answers(tiny_llama, "int4"), ("Save", "save")]
    with pytest.raises(KeyboardInterrupt):
        follow(*steps[:answered], ("", KeyboardInterrupt))
    follow(("Resume", True), *steps[answered:], name=None)
    config = store.load("demo").provider
    assert (config.model, config.quantization.type) == (str(tiny_llama), "int4")


def test_declining_to_resume_starts_afresh(tiny_llama, tiny_neox, home):
    with pytest.raises(KeyboardInterrupt):
        follow(*five_answers(tiny_llama, "int4"), ("Save", KeyboardInterrupt))
    follow(("Resume", False), *five_answers(tiny_neox), ("Save", "save"))
    assert store.load("demo").provider.quantization.type == "fp8"
    assert list((home / "unfinished").iterdir()) == []


def test_damaged_unfinished_answers_are_passed_over(tiny_llama, home):
    (home / "unfinished").mkdir(parents=True)
    (home / "unfinished" / "demo.json").write_text('{"subject": "demo", "answ')
    follow(*five_answers(tiny_llama), ("Save", "save"))
    assert store.names() == ["demo"]


def test_another_distribution_is_replaced_only_with_consent(tiny_llama, tiny_neox):
    follow(*five_answers(tiny_llama), ("Save", "save"))
    taken = [("Save", "name"), ("name", "demo"), ("Save", "save"), ("demo exists", False)]
    follow(*five_answers(tiny_neox), *taken, ("Save", "name"), ("name", "neox"), ("Save", "save"), name=None)
    assert [store.load(name).provider.model for name in ("demo", "neox")] == [str(tiny_llama), str(tiny_neox)]


def test_a_smaller_model_lowers_the_length_and_says_so(smol_folder, tiny_llama, capsys):
    follow(*five_answers(smol_folder), ("Save", "model"), ("model", str(tiny_llama)), ("Save", "save"))
    assert store.load("demo").provider.max_seq_len == 512
    assert "max_seq_len is now 512" in capsys.readouterr().err
