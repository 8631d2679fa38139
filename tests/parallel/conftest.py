import functools

import pytest

from support.models import save_tiny_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def save(family, **settings):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **settings)

    return save
