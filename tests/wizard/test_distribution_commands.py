import pytest
import yaml

from llama_wizard.providers.reference.planner.plan import Plan
from support.cli import lines, llama


@pytest.fixture
def file(tmp_path, tiny_llama):
    path = tmp_path / "demo.yaml"
    path.write_text(f"name: demo\nprovider:\n  model: {tiny_llama}\n  quantization: FP8\n  max_seq_len: 0.5k\n")
    return path


def names():
    return [distribution["name"] for distribution in llama("list", "--json").json()]


def test_install_gives_what_the_wizard_gives(file, tiny_llama):
    assert "The model generates" in llama("install", file).err
    llama("setup", "asked", "--yes", "--no-download", stdin=lines(tiny_llama, "fp8", "", "", ""))
    assert llama("show", "demo", "--json").json() == {**llama("show", "asked", "--json").json(), "name": "demo"}


@pytest.mark.parametrize(
    ("flag", "value", "code"), [("--max-seq-len", "1k", 2), ("--environment", "{type: venv, python: 3.99}", 3)]
)
def test_install_saves_nothing_that_cannot_work(file, flag, value, code):
    llama("install", file, flag, value, code=code)
    assert names() == []


def test_validate_prints_the_normal_form_and_saves_nothing(file, home):
    printed = llama("validate", file, "--json").json()
    assert printed["environment"] == {"type": "current"} and printed["provider"]["max_seq_len"] == 512
    assert printed["server"] == {"host": "127.0.0.1", "port": 8321, "api_key": None}
    assert yaml.safe_load(llama("validate", file).out) == printed
    assert not home.exists()


def test_an_unreadable_file_is_bad_input(tmp_path):
    assert "No such file" in llama("validate", tmp_path / "absent.yaml", code=2).err
    assert "Is a directory" in llama("install", tmp_path, code=2).err


def test_what_show_prints_installs_again(file):
    llama("install", file, "--no-download")
    shown = llama("show", "demo").out
    llama("rm", "demo", "--yes")
    llama("install", "-", "--no-download", stdin=shown)
    assert llama("show", "demo").out == shown


def test_list_goes_on_past_a_damaged_distribution(file, home, tiny_llama):
    assert "Run `llama setup`" in llama("list").err
    llama("install", file, "--no-download")
    (home / "distributions" / "broken").mkdir()
    (home / "distributions" / "broken" / "distribution.yaml").write_text("{")
    listed = llama("list")
    assert [row.split() for row in listed.out.splitlines()[1:]] == [
        ["demo", str(tiny_llama), "fp8", "current", "8321", "stopped"]
    ]
    assert "broken can't be read" in listed.err
    llama("rm", "broken", "--yes")
    assert llama("list").err == ""


def test_rm_needs_a_yes(file):
    llama("install", file, "--no-download")
    llama("rm", "demo", code=2)
    llama("rm", "demo", stdin=lines("maybe", ""))
    assert names() == ["demo"]
    llama("rm", "demo", stdin="y\n")
    assert names() == []


@pytest.mark.parametrize("command", ["show", "rm", "configure", "run", "serve", "pull", "bench"])
def test_a_mistyped_name_is_offered_the_right_one(file, command):
    llama("install", file, "--no-download")
    assert "Did you mean the distribution 'demo'?" in llama(command, "dmeo", code=2).err


def test_a_name_is_never_a_path(file):
    llama("install", file, "--no-download")
    llama("rm", "../distributions/demo", "--yes", code=2)
    assert names() == ["demo"]


def test_install_saves_what_does_not_fit_and_goes_on_only_by_force(file, monkeypatch):
    monkeypatch.setattr(Plan, "fits", False)
    assert "does not fit" in llama("install", file, code=3).err and names() == ["demo"]
    assert "Warning" in llama("install", file, "--no-download").err
    assert "The model generates" in llama("install", file, "--force").err
