import pytest

from llama_wizard.distributions import store
from llama_wizard.wizard.actions import serving
from support.upstream import Upstream


@pytest.fixture(autouse=True)
def _own_machine(home, tmp_path, monkeypatch):
    """No test sees the user's services or downloads, and none leaves a server running."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("llama_wizard.hub.cached_configs", dict)
    yield
    for name in store.names_with_server_records():
        serving.stop(name)


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server
