import pytest

from llama_wizard.errors import BadInputError
from llama_wizard.model_names import catalogue, resolve_model
from llama_wizard.providers.reference.config import ReferenceConfig


@pytest.mark.parametrize("model", ["3.1-8B", "3.1-70B", "3.1-405B", "3.2-1B", "3.2-3B", "3.3-70B"])
def test_every_spelling_of_a_llama_is_one_model(model):
    hub_id = f"meta-llama/Llama-{model}-Instruct"
    spellings = [
        f"Meta-Llama{model}-Instruct",
        f"Llama{model}-Instruct",
        f" llama-{model}-instruct ",
        f"llama{model.replace('-', ':').lower()}",
        hub_id,
        hub_id.lower(),
        f"https://huggingface.co/{hub_id}/",
    ]
    assert {resolve_model(spelling) for spelling in spellings} == {hub_id}


def test_no_short_name_is_taken_by_another_model():
    for entry in catalogue():
        assert {resolve_model(name) for name in (entry.name, *entry.aliases)} == {entry.id}


def test_a_hub_id_outside_the_catalogue_is_kept_as_written():
    assert resolve_model("Acme/My_Model-1.5") == "Acme/My_Model-1.5"


def test_a_near_miss_is_offered_its_model():
    with pytest.raises(BadInputError, match=r"Did you mean meta-llama/Llama-3\.1-8B-Instruct\?"):
        resolve_model("Lama3.1-8B-Instrct")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("qwen3.5", "Qwen/Qwen3.5-9B"),
        ("qwen3.5:latest", "Qwen/Qwen3.5-9B"),
        ("Gemma4:LATEST", "google/gemma-4-E4B-it"),
        ("gpt-oss:20b", "openai/gpt-oss-20b"),
        ("mistral", "mistralai/Mistral-7B-Instruct-v0.3"),
        ("qwen2.5-coder:7b", "Qwen/Qwen2.5-Coder-7B-Instruct"),
        ("qwen3:4b", "Qwen/Qwen3-4B-Instruct-2507"),
        ("smollm2:latest", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    ],
)
def test_ollamas_names_are_understood(name, model):
    assert resolve_model(name) == model


@pytest.mark.parametrize(
    "name", ["qwen2.5:7b", "llama3:8b", "qwen3.5:2b", "qwen3-vl:8b", "gemma3n:1b", "mixtral", "phi4-mini", "gemma2"]
)
def test_a_different_model_is_not_offered_as_a_typo(name):
    with pytest.raises(BadInputError) as refusal:
        resolve_model(name)
    assert "Did you mean" not in refusal.value.fix
    assert ("only qwen3.5:4b, qwen3.5:9b" in refusal.value.fix) == (name == "qwen3.5:2b")


def test_a_default_needs_no_login():
    assert all(entry.chat and not entry.gated for entry in catalogue() if entry.may_be_default)


def test_a_folder_hides_an_alias_only_if_it_holds_a_model(tmp_path):
    (tmp_path / "smollm2").mkdir()
    assert resolve_model("smollm2", tmp_path) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    (tmp_path / "smollm2" / "config.json").write_text("{}")
    assert resolve_model("smollm2", tmp_path) == str(tmp_path / "smollm2")


def test_only_a_gguf_file_is_a_model(tmp_path):
    (tmp_path / "model.bin").touch()
    with pytest.raises(BadInputError, match="any other model is a folder"):
        resolve_model("model.bin", tmp_path)
    (tmp_path / "model.bin").write_bytes(b"GGUF")
    assert resolve_model("model.bin", tmp_path) == str(tmp_path / "model.bin")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("Acme/M-GGUF:q4_k_m", "Acme/M-GGUF:Q4_K_M"),
        ("hf.co/Acme/M-GGUF:UD-Q4_K_XL", "Acme/M-GGUF:UD-Q4_K_XL"),
        ("huggingface.co/Acme/M-GGUF:latest", "Acme/M-GGUF"),
        ("Acme/M-GGUF:Q8_0/m-00002-of-00002.gguf", "Acme/M-GGUF:Q8_0/m-00001-of-00002.gguf"),
        ("https://huggingface.co/Acme/M-GGUF/resolve/main/m%2B.gguf?download=true", "Acme/M-GGUF:m+.gguf"),
    ],
)
def test_a_gguf_on_the_hub_has_one_spelling(name, model):
    assert resolve_model(name) == resolve_model(model) == model


@pytest.mark.parametrize("name", ["", "a/b/c", "a/b--c", "a/..", "a\0b", "a/\x1b[2J", "x" * 5000], ids=range(7))
def test_what_names_nothing_is_refused(name):
    with pytest.raises(BadInputError, match="Give a Hub id"):
        resolve_model(name)


@pytest.mark.parametrize("name", ["私の\u3000モデル", "My\u00a0Models", "a\u200cb", "a\tb\nc", "end ", "it's [x] $y"])
def test_a_folder_may_have_any_name(tmp_path, name):
    (tmp_path / name).mkdir()
    assert ReferenceConfig(model=str(tmp_path / name)).model == str(tmp_path / name)
