import gc
import os
import signal

# Test files run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The tests start hundreds of programs, which would each compile the same modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch

from llama_wizard import hub
from support.models import PYTHIA, SMOL, save_tiny_model

# As in the product. With torch and transformers loaded, each full collection walks a million objects.
gc.set_threshold(200_000)

# A job started in the background ignores Ctrl-C, and so would every program that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is imported, which transformers may do in any test.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Fixtures that outlive a test must not write to the real home either."""
    os.environ["LLAMA_WIZARD_HOME"] = str(tmp_path_factory.mktemp("session-home"))
    os.environ.pop("LLAMA_WIZARD_CPU_KERNEL", None)
    # Nor may any test see the models that the developer keeps in other apps.
    os.environ["OLLAMA_MODELS"] = str(tmp_path_factory.mktemp("ollama"))
    os.environ["LMSTUDIO_HOME"] = str(tmp_path_factory.mktemp("lm-studio"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_WIZARD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def smol_folder():
    return hub.fetch(SMOL)


@pytest.fixture(scope="session")
def pythia_folder():
    return hub.fetch(PYTHIA)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Shared by every test: copy it before changing it."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-llama", "llama")


@pytest.fixture(scope="session")
def tiny_neox(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-neox", "gpt_neox")
