import re
import shutil

import pytest

from support.cli import FRANCE, VECTOR_FP8, lines, llama, spawn
from support.fake_hub import unreachable_hub
from support.models import PYTHIA, SMOL

QUICK = ("--yes", "--no-download")


def saved(name="demo"):
    return llama("show", name, "--json").json()["provider"]


def asked(result):
    return re.findall(r"(?m)^(\w+) \[.*\]: $", result.err)


def test_five_piped_answers_lead_to_paris_on_a_vector_kernel(smol_folder):
    setup = spawn("setup", "demo", "--yes", stdin=lines(SMOL, "fp8", "", 4096, 1))
    assert asked(setup) == ["model", "quantization", "torch_seed", "max_seq_len", "max_batch_size"]
    assert "The model generates" in setup.err and setup.out == ""
    assert saved()["quantization"] == {"type": "fp8", "format": "e4m3", "granularity": "row"}

    answer = spawn("run", "demo", FRANCE, "--temperature", 0)
    assert answer.out.startswith("The capital of France is Paris")
    assert VECTOR_FP8.match(answer.err)


def test_pythia_generates_with_one_scale_a_tensor(pythia_folder):
    llama("setup", "neox", "--yes", stdin=lines(PYTHIA, "e4m3_e4m3_f16", "", "", ""))
    assert saved("neox")["max_seq_len"] == 2048
    answer = llama("run", "neox", "Sunday, Monday, Tuesday, Wednesday,", "--temperature", 0, "--max-tokens", 4)
    assert answer.out.startswith(" Thursday")
    assert "fp8 (e4m3 by tensor)" in answer.err and "no chat template" in answer.err


def test_a_bad_answer_is_explained_and_asked_again(tiny_llama):
    answers = lines("/no/such/folder", tiny_llama, "fp9", " FP8 ", "abc", 0, -5, "4k", "0.25k", 0, 2)
    result = llama("setup", "demo", *QUICK, stdin=answers)
    for reason in ("There is no folder", "Did you mean 'fp8'?", "not a whole number", "-5 is too small", "512 or less"):
        assert reason in result.err
    assert [saved()[key] for key in ("torch_seed", "max_seq_len", "max_batch_size")] == [0, 256, 2]


def test_answers_from_windows_are_understood(tiny_llama):
    llama("setup", "demo", *QUICK, stdin=f"{tiny_llama}\r\nint8\r\n\r\n\r\n3".encode("utf-8-sig"))
    assert (saved()["model"], saved()["max_batch_size"]) == (str(tiny_llama), 3)


def test_input_that_ends_early_is_resumed_only_on_request(tiny_llama):
    ended = llama("setup", "demo", *QUICK, stdin=lines(tiny_llama, "int8"), code=2)
    assert "ended at the question 'torch_seed'" in ended.err and "`llama setup demo --resume`" in ended.err
    assert llama("list", "--json").json() == []
    assert asked(llama("setup", "demo", *QUICK, code=2)) == ["model"]

    llama("setup", "demo", "--resume", *QUICK, stdin=lines(7, "", ""))
    assert (saved()["quantization"]["type"], saved()["torch_seed"]) == ("int8", 7)


def test_a_flag_skips_its_question(tiny_llama):
    flags = ("--model", tiny_llama, "--quantization", "int4", "--max-batch-size", 3, "--port", 9000)
    assert asked(llama("setup", "demo", *flags, *QUICK, stdin=lines("", ""))) == ["torch_seed", "max_seq_len"]
    assert (saved()["quantization"]["type"], saved()["max_batch_size"]) == ("int4", 3)


@pytest.mark.parametrize(
    ("arguments", "code", "reason"),
    [
        (["demo", "--quantization", "fp9"], 2, "Did you mean 'fp8'?"),
        (["demo", "--api-key", "sk-hush"], 2, "environment variable"),
        (["demo", "--environment", "docker"], 3, "--environment"),
        (["../up"], 2, "not a valid name"),
        ([""], 2, "name: '' is not valid"),
    ],
)
def test_a_bad_argument_stops_before_any_question(home, arguments, code, reason, monkeypatch):
    monkeypatch.setenv("PATH", str(home))  # where there is no container engine
    result = llama("setup", *arguments, code=code)
    assert reason in result.err and "hush" not in result.err
    assert asked(result) == [] and not home.exists()


def test_configure_keeps_every_answer_on_enter(tiny_llama):
    llama(
        "setup",
        "demo",
        "--speculation",
        "off",
        *QUICK,
        stdin=lines(tiny_llama, "{type: int8, group_size: 32}", 0, 99, 2),
    )
    before = saved()
    llama("configure", "demo", *QUICK, stdin="\n" * 5)
    assert saved() == before and before["torch_seed"] == 0
    llama("configure", "demo", *QUICK, stdin=lines("", "", "none", "", ""))
    assert saved() == {**before, "torch_seed": None}


def test_the_review_changes_any_field(tiny_llama):
    review = lines("prot", "port", 9000, "name", "other", "quantization", "bf16", "")
    result = llama("setup", "demo", "--no-download", stdin=lines(tiny_llama, "", "", "", "") + review)
    assert "Did you mean 'port'?" in result.err
    [distribution] = llama("list", "--json").json()
    assert (distribution["name"], distribution["server"]["port"]) == ("other", 9000)
    assert distribution["provider"]["quantization"] == {"type": "bf16"}


def test_an_unnamed_set_up_never_replaces_another(tiny_llama):
    for _ in range(2):
        llama("setup", *QUICK, stdin=lines(tiny_llama, "", "", "", ""))
    assert [distribution["name"] for distribution in llama("list", "--json").json()] == ["tiny-llama", "tiny-llama-2"]


def test_markup_and_escape_codes_stay_text(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "[red]a :smile: [b]")
    result = llama("setup", "demo", *QUICK, stdin=lines(folder, "[/bold]\x1b[2J", "", "", "", ""))
    assert str(folder) in result.err and r"[/bold]\x1b[2J" in result.err and "\x1b" not in result.err
    assert str(folder) in llama("list").out


def test_an_unreachable_model_can_still_be_saved(tmp_path):
    with unreachable_hub(tmp_path) as env:
        answers = lines("Meta-Llama3.1-8B-Instruct", "fp8", "", "8k", 1)
        result = spawn("setup", "demo", *QUICK, stdin=answers, env=env)
    assert result.err.count("You can still save this set-up") == 1
    assert (saved()["model"], saved()["max_seq_len"]) == ("meta-llama/Llama-3.1-8B-Instruct", 8192)


def test_a_missing_model_is_kept_if_typed_twice_and_survives_a_resume(fake_hub):
    first = spawn("setup", "demo", *QUICK, stdin=lines("acme/private", "acme/private", ""), env=fake_hub.env, code=2)
    assert "Enter it again to keep it anyway" in first.err
    spawn("setup", "demo", "--resume", *QUICK, stdin=lines("", "1k", ""), env=fake_hub.env)
    assert (saved()["model"], saved()["max_seq_len"]) == ("acme/private", 1024)


def test_with_no_answers_piped_a_flag_changes_only_its_own_setting(tiny_llama):
    llama("setup", "demo", *QUICK, stdin=lines(tiny_llama, "int8", 7, 99, ""))
    before = saved()
    llama("configure", "demo", "--max-seq-len", "0.25k", *QUICK)
    assert saved() == {**before, "max_seq_len": 256}
    llama("configure", "demo", "--max-seq-len", 128, *QUICK, stdin=lines("", "int4"), code=2)  # a script cut short
    assert saved() == {**before, "max_seq_len": 256}


def test_a_purpose_changes_the_defaults_but_not_the_questions(tiny_llama):
    result = llama("setup", "demo", "--purpose", "team", *QUICK, stdin=lines(tiny_llama, "", "", "", ""))
    assert asked(result) == ["model", "quantization", "torch_seed", "max_seq_len", "max_batch_size"]
    assert saved()["max_batch_size"] > 4
    assert "Did you mean 'agent'?" in llama("setup", "--purpose", "agnet", code=2).err
