import functools

import pytest

from llama_wizard import hardware
from support.models import save_tiny_model


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On models this small, more would only wait for each other."""
    monkeypatch.setattr(hardware, "usable_threads", lambda: 1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """An architecture's tiny model. Shared by every test: copy it before changing it."""
    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp("models") / family, family))
