import pytest

from support.cli import llama


def validate(provider, *flags, code=0, rest=""):
    text = "name: demo\nprovider:\n" + "".join(f"  {line}\n" for line in provider) + rest
    return llama("validate", "-", "--json", *flags, stdin=text, code=code)


@pytest.mark.parametrize(
    ("written", "when_set", "when_unset"),
    [
        ("${env.X:d}", "x", "d"),
        ("${env.X:=d}", "x", "d"),
        ("${env.X:=}", "x", None),
        ("${env.X:=null}", "x", None),
        ("${env.X+v}", "v", None),
        ("${env.X:+v}", "v", None),
        ("a-${env.X:=refs/pr:1}-${env.X:+b}", "a-x-b", "a-refs/pr:1-"),
    ],
)
def test_each_form_is_filled_in(monkeypatch, written, when_set, when_unset):
    for value, expected in (("x", when_set), ("", when_unset)):
        monkeypatch.setenv("X", value)
        assert validate(["model: a/b", f"revision: {written}"]).json()["provider"]["revision"] == expected


def test_a_value_is_typed_like_any_other_and_is_never_yaml(monkeypatch):
    monkeypatch.setenv("LENGTH", "8k")
    monkeypatch.setenv("REVISION", "x: [y] # z")
    provider = validate(["model: a/b", "max_seq_len: ${env.LENGTH}", "revision: ${env.REVISION}"]).json()["provider"]
    assert (provider["max_seq_len"], provider["revision"]) == (8192, "x: [y] # z")


def test_unset_variables_are_reported_once_beside_other_faults():
    lines = ["model: ${env.NO_MODEL}", "max_seq_len: lots", "revision: ${env.OPEN", "max_seq_len: 1"]
    first, second, third, fourth = validate(lines, code=2).err.splitlines()
    assert "<stdin>:3: provider.model: NO_MODEL is not set. Export it" in first
    assert second.startswith("<stdin>:4: provider.max_seq_len")
    assert third.startswith("<stdin>:5: provider.revision: This is not a whole reference")
    assert fourth.startswith("<stdin>:6: max_seq_len is already set on line 4")


def test_a_flag_stands_in_for_an_unset_variable():
    assert validate(["model: ${env.NO_MODEL}"], "--model", "a/b").json()["provider"]["model"] == "a/b"


def test_secrets_stay_references(monkeypatch, home):
    monkeypatch.setenv("MY_TOKEN", "sk-hush")
    text = "name: demo\nprovider:\n  type: remote\n  model: m\n  api_key: ${env.MY_TOKEN}\n"
    text += "server:\n  API-Key: ${env.MY_TOKEN}"
    llama("install", "-", "--no-download", stdin=text)
    saved = (home / "distributions" / "demo" / "distribution.yaml").read_text()
    assert saved.count("${env.MY_TOKEN}") == 2 and "hush" not in saved

    error = validate(["model: a/b"], rest="environment:\n  type: docker\n  run_args: -e T=${env.MY_TOKEN}", code=2).err
    assert "MY_TOKEN looks like a secret" in error and "hush" not in error


def test_an_address_with_a_login_is_not_filled_in(monkeypatch):
    rest = "environment:\n  type: docker\n  build_args: --build-arg proxy=${env.MY_PROXY}"
    monkeypatch.setenv("MY_PROXY", "http://proxy.example:3128")
    assert validate(["model: a/b"], rest=rest).json()["environment"]["build_args"][1].endswith(":3128")
    monkeypatch.setenv("MY_PROXY", "http://me:hush@proxy.example:3128")
    error = validate(["model: a/b"], rest=rest, code=2).err
    assert "MY_PROXY holds a login" in error and "hush" not in error


def test_a_bare_reference_inside_braces_gets_its_fix():
    assert "in quotes" in validate(["model: a/b"], rest="server: {api_key: ${env.KEY}}", code=2).err


def test_every_template_is_listed_and_valid():
    names = [template["name"] for template in llama("list", "--templates", "--json").json()]
    assert names == ["container", "gpu-24gb", "h100", "laptop"]
    for name in names:
        assert llama("validate", "--template", name, "--json").json()["name"] == name
    assert "Did you mean 'laptop'" in llama("install", "--template", "labtop", code=2).err
    assert ", ".join(names) in llama("install", code=2).err


def test_a_template_takes_flags(tiny_llama):
    llama(
        "install", "--template", "laptop", "--name", "mine", "--model", tiny_llama, "--max-seq-len", 64, "--no-download"
    )
    assert llama("show", "mine", "--json").json()["provider"]["max_seq_len"] == 64
