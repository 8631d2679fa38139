import warnings

import pytest

from support.models import SMOL
from support.serving import serving


@pytest.fixture(autouse=True)
def _allow_completions():
    """OpenAI's client marks the whole completions route as deprecated."""
    warnings.filterwarnings("ignore", "^deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def server(tmp_path_factory, smol_folder):
    with serving(tmp_path_factory.mktemp("server"), SMOL, "--max-seq-len", "8k", "--max-batch-size", 3) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture
def strict_client(server):
    """It checks each response against the types that OpenAI generates from its specification."""
    with server.client(_strict_response_validation=True) as opened:
        yield opened
