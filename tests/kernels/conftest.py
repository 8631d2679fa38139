import platform

import pytest

from llama_wizard.providers.reference.kernels.cpu import library
from support import emulator


@pytest.fixture(scope="session")
def neon_executable(tmp_path_factory):
    return emulator.build(tmp_path_factory.mktemp("neon"))


@pytest.fixture(params=["avx512-bf16", "avx512", "avx2", "neon", "portable"])
def isa(request, monkeypatch):
    if request.param == "neon" and platform.machine() == "x86_64":
        emulator.install(monkeypatch, request.getfixturevalue("neon_executable"))
        monkeypatch.setattr(library, "supported_isas", lambda: ["neon"])
    elif request.param not in library.supported_isas():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv(library.ISA_VARIABLE, request.param)
    return request.param
