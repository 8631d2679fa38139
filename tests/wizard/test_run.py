import pytest

from support.cli import lines, llama

GREEDY = ("--temperature", 0, "--max-tokens", 12)


def test_piped_text_follows_the_prompt(tiny_llama):
    whole = llama("run", tiny_llama, "Sum up:\n\nsome text", *GREEDY).out
    assert llama("run", tiny_llama, "Sum up:", *GREEDY, stdin="some text\n").out == whole
    assert llama("run", tiny_llama, *GREEDY, stdin="Sum up:\n\nsome text".encode("utf-16")).out == whole
    assert llama("run", tiny_llama, "Sum up:", *GREEDY).out != whole


def test_a_pictures_path_gets_a_note_beside_the_answer(tiny_llama):
    result = llama("run", tiny_llama, "Describe ./cat.png", *GREEDY)
    assert "can't see pictures" in result.err and "can't see" not in result.out


def test_a_seed_repeats_an_answer(tiny_llama):
    for flag in ("--seed", "--torch-seed"):
        first, again, other = (llama("run", tiny_llama, "Hi", "--max-tokens", 20, flag, seed).out for seed in (0, 0, 1))
        assert first == again != other


def test_a_flag_beats_the_file_and_leaves_it_alone(tiny_llama):
    llama("setup", "demo", "--yes", "--no-download", stdin=lines(tiny_llama, "fp8", "", "", ""))
    assert "Running in int8" in llama("run", "demo", "Hi", "--quantization", "int8", *GREEDY).err
    assert llama("show", "demo", "--json").json()["provider"]["quantization"]["type"] == "fp8"


def test_a_file_is_a_target(tiny_llama, tmp_path):
    (tmp_path / "demo.yaml").write_text(f"name: demo\nprovider: {{model: {tiny_llama}, quantization: fp32}}")
    assert "Running in fp32" in llama("run", tmp_path / "demo.yaml", "Hi", *GREEDY).err


@pytest.mark.parametrize(
    ("arguments", "stdin", "code", "reason"),
    [
        ([], " \n", 2, "The prompt is empty"),
        ([], b"caf\xe9", 2, "not UTF-8"),
        (["caf\udce9"], "", 2, "not valid Unicode"),
        (["Hi", "--temperature", "nan"], "", 2, "It must be 0 or more"),
        (["x" * 100, "--max-seq-len", 64], "", 2, "leaves no room for an answer"),
        (["Hi", "--max-seq-len", "8k"], "", 2, "Set max_seq_len to 512 or less"),
        (["Hi", "--device", "cuda:99"], "", 3, "device is cuda:99"),
    ],
)
def test_a_refusal_names_its_cause_and_prints_no_answer(tiny_llama, arguments, stdin, code, reason):
    result = llama("run", tiny_llama, *arguments, stdin=stdin, code=code)
    assert reason in result.err and result.out == ""
