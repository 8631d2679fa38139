"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util
import warnings

import numpy as np
import pytest
import torch

from support.gpu import real_or_simulated

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def card():
    torch.manual_seed(0)
    # The interpreter computes in numpy, also on the padding that no result depends on.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        yield real_or_simulated()
