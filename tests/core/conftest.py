import os

import pytest
from huggingface_hub import close_session, constants, hf_api

from llama_wizard.hub import fetching
from support.fake_hub import FakeHub


@pytest.fixture
def fake_hub(tmp_path, tiny_llama):
    """Holds acme/tiny."""
    with FakeHub(tmp_path / "huggingface") as hub:
        hub.publish("acme/tiny", tiny_llama)
        yield hub


@pytest.fixture
def hub_in_process(fake_hub, monkeypatch):
    """huggingface_hub read its settings when it was imported, so they are pointed at the fake Hub one by one."""
    settings = {
        "ENDPOINT": fake_hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": fake_hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(fake_hub.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "DOWNLOAD_CHUNK_SIZE": 2**16,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", fake_hub.url)
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "HF_HUB_OFFLINE"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_XET_CACHE", str(fake_hub.cache.with_name("xet")))
    close_session()
    fetching._try_to_complete.cache_clear()
    yield
    close_session()
