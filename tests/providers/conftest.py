import os
import tempfile
from unittest import mock

import pytest


@pytest.fixture(scope="module")
def ray_folder():
    """A socket's path may have 107 bytes, which rules out pytest's own folders. The provider's variables are undone."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder, mock.patch.dict(os.environ):
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN="5e" * 32)
        yield folder
