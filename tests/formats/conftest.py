import functools

import pytest

from support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """An architecture's tiny model. Shared by every test: copy it before changing it."""
    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp("models") / family, family))
