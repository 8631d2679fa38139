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


def test_a_folder_hides_an_alias_only_if_it_holds_a_model(tmp_path):
    (tmp_path / "smollm2").mkdir()
    assert resolve_model("smollm2", tmp_path) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    (tmp_path / "smollm2" / "config.json").write_text("{}")
    assert resolve_model("smollm2", tmp_path) == str(tmp_path / "smollm2")


@pytest.mark.parametrize(("name", "advice"), [("model.bin", "a model is a folder"), ("m.GGUF", "--provider remote")])
def test_a_weights_file_is_not_a_model(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(BadInputError, match=advice):
        resolve_model(name, tmp_path)


@pytest.mark.parametrize("name", ["", "a/b/c", "a/b--c", "a/..", "a\0b", "a/\x1b[2J", "x" * 5000], ids=range(7))
def test_what_names_nothing_is_refused(name):
    with pytest.raises(BadInputError, match="Give a Hub id"):
        resolve_model(name)


@pytest.mark.parametrize("name", ["私の\u3000モデル", "My\u00a0Models", "a\u200cb", "a\tb\nc", "end ", "it's [x] $y"])
def test_a_folder_may_have_any_name(tmp_path, name):
    (tmp_path / name).mkdir()
    assert ReferenceConfig(model=str(tmp_path / name)).model == str(tmp_path / name)
