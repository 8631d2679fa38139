"""The plug-in is the example in docs/plugins.md, installed as a package is."""

import re
import sys
from pathlib import Path

import jsonschema
import pytest

from llama_wizard.providers import plugins
from support.cli import lines, llama

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plugins.md").read_text(), re.S)[1]
FILE = "{name: loud, provider: {type: echo, model: any, word: hey, times: 2}}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source=EXAMPLE, name="echo", package="llama_echo"):
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{plugins.GROUP}]\n{name} = {package}:ENTRY\n")
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        plugins._points.cache_clear()

    yield install
    plugins._points.cache_clear()
    sys.modules.pop("llama_echo", None)


def test_it_installs_and_answers(install):
    install()
    llama("install", "-", stdin=FILE)
    assert llama("run", "loud", "Hi").out == "heyhey\n"
    assert "at least 1" in llama("validate", "-", stdin=FILE.replace("2", "0"), code=2).err


def test_its_fields_are_flags(install):
    extra = (
        "    shouts: bool = True\n    seed: int = 0\n    tags: list[int] | None = None\n    port: int = 1\n    times:"
    )
    install(EXAMPLE.replace("    times:", extra))
    llama("install", "-", stdin=FILE)
    assert llama("run", "loud", "Hi", "--word=ho", "--times", 3, "--seed", 1, "--provider-seed", 2).out == "hohoho\n"
    flags = ["--no-shouts", "--seed", 5, "--tags", "1, 2", "--provider-port", 7, "--port", 8]
    changed = llama("validate", "loud", "--json", *flags).json()
    assert [changed["provider"][key] for key in ("shouts", "seed", "tags", "port")] == [False, 5, [1, 2], 7]
    assert changed["server"]["port"] == 8
    assert "at least 1" in llama("validate", "loud", "--times", 0, code=2).err
    assert re.search(
        r"With --provider echo:\n(  .*\n)*  --times VALUE +How often to say it", llama("run", "--help").out
    )
    assert "--times" in llama("run", "loud", "--timse", 2, code=2).err


def test_its_key_stays_a_reference(install, home, monkeypatch):
    source = EXAMPLE.replace("    times:", "    api_key: KeyReference = None\n    times:")
    source = source.replace("self.config.word *", "read_key(self.config.api_key) *")
    install(f"from llama_wizard.providers.keys import KeyReference, read_key\n{source}")
    monkeypatch.setenv("ECHO_KEY", "hush")
    assert "hush" not in llama("install", "-", stdin=FILE.replace("times: 2", "api_key: hush"), code=2).err
    llama("install", "-", stdin=FILE.replace("times: 2", "api_key: '${env.ECHO_KEY}'"))
    assert llama("run", "loud", "Hi").out == "hush\n"
    assert not any(b"hush" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_it_is_in_the_schema(install):
    install(EXAMPLE.replace("    times:", "    quantization: int = 0\n    times:").replace("EchoConfig", "RayConfig"))
    validator = jsonschema.Draft202012Validator(llama("schema").json())
    for provider, is_valid in [
        ({"type": "echo", "word": "hey"}, True),
        ({"type": "echo", "word": "hey", "times": 0}, False),
        ({"type": "ray", "replicas": 2}, True),
        ({"type": "vllm", "pipeline_parallel_size": 2, "quantization": "fp8"}, True),
        ({"replicas": 2}, False),
    ]:
        assert validator.is_valid({"name": "a", "provider": {"model": "m", **provider}}) == is_valid


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_wizard_asks_its_fields(install, tiny_llama, by_flag):
    install()
    start = [] if by_flag else [tiny_llama, "", "", "", "", "provider", "echo"]
    answers = lines(*start, "x", "hey", "any", "0", "3", "save")
    done = llama("setup", "loud", *["--provider", "echo"] * by_flag, stdin=answers)
    assert all(words in done.err for words in ("What to say.", "at least 2", "How often to say it.", "at least 1"))
    assert llama("show", "loud", "--json").json()["provider"] == {
        "type": "echo",
        "model": "any",
        "word": "hey",
        "times": 3,
    }
    llama("configure", "loud", stdin=lines("", "ho", "", "save"))
    assert llama("run", "loud", "Hi").out == "hohoho\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import missing_library", "No module named 'missing_library'"),
        ("ENTRY = 1", "no ProviderEntry"),
        ("from pydantic import SecretStr\n" + EXAMPLE.replace("word: str", "word: SecretStr | None"), "asterisks"),
        (EXAMPLE.replace('= "echo"', '= "other"'), "must default to 'echo'"),
        (EXAMPLE.replace("summary=", "questions=('nope',), summary="), "no field nope"),
    ],
    ids=["import", "entry", "secret", "type", "questions"],
)
def test_a_broken_one_harms_only_its_users(install, tiny_llama, source, words):
    install(source)
    refusal = llama("validate", "-", stdin=FILE, code=1).err
    assert words in refusal and "uninstall llama-echo" in refusal
    llama("install", "-", "--dry-run", stdin=f"{{name: a, environment: venv, provider: {{model: {tiny_llama}}}}}")
    assert "--replicas" in llama("run", "--help").out
    schema = llama("schema")
    assert "RayConfig" in schema.json()["$defs"] and words in schema.err


def test_names_are_not_taken_over(install, tiny_llama):
    install("raise SystemExit(9)", "reference", "aaa")
    install()
    install(package="llama_echo2")
    llama("validate", "-", stdin=f"{{name: a, provider: {{model: {tiny_llama}}}}}")
    assert "llama-echo and llama-echo2 each" in llama("validate", "-", stdin=FILE, code=1).err


def test_a_built_environment_must_be_told_its_package(install):
    install()
    dry_run = ["install", "-", "--dry-run", "--environment"]
    assert "environment.packages" in llama(*dry_run, "venv", stdin=FILE, code=2).err
    plan = llama(*dry_run, "{type: venv, packages: [llama-echo]}", stdin=FILE).out
    assert "llama-echo==1.0" in plan and "torch" not in plan
