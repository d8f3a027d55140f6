"""The kernel paths that tests run on."""

import pytest
import torch

_NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
TUNED = pytest.param("cuda", marks=_NEEDS_GPU)
PORTABLE = pytest.param("portable", marks=_NEEDS_GPU)
LIBRARY = pytest.param("library", marks=_NEEDS_GPU)

# Narrows the `device` fixture, for tests of what happens around the kernels, which all GPU paths share.
ONE_GPU_PATH = pytest.mark.parametrize("device", ["cpu", TUNED], indirect=True)
