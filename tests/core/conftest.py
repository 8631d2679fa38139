import pytest

from support.fake_hub import FakeHub


@pytest.fixture
def fake_hub(tmp_path, tiny_llama):
    """Holds acme/tiny."""
    with FakeHub(tmp_path / "huggingface") as hub:
        hub.publish("acme/tiny", tiny_llama)
        yield hub
