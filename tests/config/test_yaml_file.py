import random
from pathlib import Path

import pytest
import yaml

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.distributions.yaml_file import parse, read_distribution, to_yaml
from llama_wizard.errors import BadInputError

FROZEN = Path(__file__).with_name("version-1.yaml")
PLAIN = "name: demo\nprovider:\n  model: acme/tiny\n  quantization: fp8\n  max_seq_len: 4096\n"


def read(content, folder=FROZEN.parent):
    return parse(content.encode() if isinstance(content, str) else content, "demo.yaml", folder)


def holds(whole, part):
    return all(holds(whole[key], part[key]) for key in part) if isinstance(part, dict) else whole == part


def test_a_version_1_file_keeps_every_value():
    assert holds(read_distribution(FROZEN).model_dump(mode="json"), yaml.safe_load(FROZEN.read_text()))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        PLAIN.replace("\n", "\t \n"),
        PLAIN.replace(" ", "\xa0"),
        f"```yaml\n{PLAIN}```\n",
        f"---\n{PLAIN}server:\nenvironment:\n",
        PLAIN.replace("max_seq_len: 4096", "Max-Seq-Len: 4,096  # tokens"),
        PLAIN.replace("4096", "04096").replace("fp8", "{type: FP8}"),
        '{"name": "demo", "provider": {"model": "acme/tiny", "quantization": "fp8_mixed", "max_seq_len": "4k"}}',
    ],
    ids=[
        "windows",
        "utf-16",
        "no-mark",
        "trailing-tabs",
        "no-break-spaces",
        "code-fence",
        "empty-sections",
        "spelling",
        "not-octal",
        "json",
    ],
)
def test_files_as_people_save_them_read_the_same(content):
    assert read(content) == from_answers(
        {"name": "demo", "model": "acme/tiny", "quantization": "fp8", "max_seq_len": 4096}
    )


def test_text_is_never_read_as_a_number_or_a_truth():
    distribution = read("name: no\nprovider: {model: acme/tiny, revision: 1.10}")
    assert (distribution.name, distribution.provider.revision) == ("no", "1.10")


def test_a_relative_model_folder_is_beside_the_file(tmp_path):
    (tmp_path / "demo.yaml").write_text(PLAIN.replace("acme/tiny", "./weights"))
    assert read_distribution(tmp_path / "demo.yaml").provider.model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "demo.yaml is empty"),
        ("- a\n", "demo.yaml:1: Expected keys and values"),
        (PLAIN + "version: 2\n", "demo.yaml:6: version: This llama-wizard reads version 1, not 2"),
        (PLAIN + "  max_seq_len: 8\n", "demo.yaml:6: max_seq_len is already set on line 5"),
        (PLAIN + "port: 80\n", "demo.yaml:6: port: Unknown key. Did you mean 'port', indented under `server`?"),
        (PLAIN.replace("  model", "\tmodel"), "demo.yaml:3: YAML does not allow a tab"),
        (PLAIN.encode() + b"# caf\xe9\n", "demo.yaml:6: This is not UTF-8"),
        (PLAIN + "server: &loop [*loop]\n", "far more than a distribution holds"),
        (PLAIN + f"a: &a {'x' * 5000}\nb: [{'*a, ' * 500}]\n", "far more than a distribution holds"),
        (PLAIN + "server:\n  api_key: sk-hush\n", "demo.yaml:7: server.api_key: Keep the key in an environment"),
        (PLAIN + "server:\n  api_key: sk-hush: x\n", "demo.yaml:7: This is not valid YAML"),
        ("#" * 1_000_001, "is over 1 MB"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_names_its_line_and_no_secret(content, message):
    with pytest.raises(BadInputError) as caught:
        read(content)
    assert message in str(caught.value) and "hush" not in str(caught.value)


def test_every_fault_is_reported_at_once():
    with pytest.raises(BadInputError) as caught:
        read(PLAIN.replace("quantization", "quantisation").replace("4096", "lots"))
    first, second = str(caught.value).splitlines()
    assert first.startswith("demo.yaml:4: provider.quantisation: Unknown key. Did you mean 'quantization'?")
    assert second == "demo.yaml:5: provider.max_seq_len: 'lots' is not a whole number."


def test_any_distribution_survives_being_saved():
    rng = random.Random(0)
    choices = {
        "name": ["demo", "null", "010", "1.10", "yes", "1e3"],
        "model": ["smollm2", "acme/tiny", "/models/a: b #c", "/modèles/模型", "/models/'a' \"b\" {c}"],
        "quantization": ["auto", "none", "fp8", "e5m2_e5m2_f16", "int8", "{type: int4, group_size: 256}", "fp32"],
        "torch_seed": [None, 0, 2**64 - 1],
        "max_seq_len": [None, 2, "128k"],
        "revision": [None, "0123456", "refs/pr/1", "true", "12e45"],
        "speculation": ["auto", "none"],
        "host": ["localhost", "::1"],
        "port": [0, 65535],
        "api_key": [None, "${env.KEY}"],
    }
    for _ in range(150):
        distribution = from_answers({key: rng.choice(values) for key, values in choices.items()})
        assert read(to_yaml(distribution)) == distribution


def test_any_damage_is_read_or_cleanly_refused():
    rng, refused = random.Random(1), 0
    for _ in range(400):
        content = bytearray(FROZEN.read_bytes())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            content[start : start + rng.randint(0, 12)] = rng.choices(
                b"{}[]:,-?*&!|>'\"\n \0\xffa1", k=rng.randint(0, 3)
            )
        try:
            distribution = read(bytes(content))
        except BadInputError as error:
            refused += 1
            assert str(error).startswith("demo.yaml")
        else:
            assert read(to_yaml(distribution)) == distribution
    assert 200 < refused < 400


ODD_PIECES = [*"\xa0\u3000\u200c\u2028\x85\ufeff\t\r\n\x1b '\"#:,[{\\$私😀", "${env.HOME}", "```", " #", ": "]


def test_any_name_of_a_folder_survives_saving_and_reading(tmp_path):
    chance = random.Random(0)
    for name in [*ODD_PIECES, *("".join(chance.choices(ODD_PIECES, k=5)) for _ in range(100))]:
        (folder := tmp_path / name / "model").mkdir(parents=True, exist_ok=True)
        (folder / "config.json").touch()
        saved = to_yaml(read("name: demo\nprovider: {model: ./model}", folder.parent))
        assert read(saved).provider.model == str(folder)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("\xa0\xa0model:\xa0./My\xa0Models,\xa0old\xa0#\xa0pasted", "My\xa0Models,\xa0old"),
        ("  {model:\xa0./My\xa0Models,\xa0max_seq_len:\xa064\xa0}", "My\xa0Models"),
        ("  model:\xa0'./a:\xa0b'", "a:\xa0b"),
    ],
)
def test_a_no_break_space_stays_inside_a_value_and_is_a_space_elsewhere(tmp_path, line, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.json").touch()
    assert read(f"name: demo\nprovider:\n{line}", tmp_path).provider.model == str(tmp_path / name)
