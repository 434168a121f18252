import os
from pathlib import Path

import accelerate
import hypothesis
import pytest
import torch
import transformers

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(INSTRUCT)


@pytest.fixture
def fresh_accelerate():
    """Accelerate's state belongs to the process, and keeps the first precision that it is given."""
    accelerate.state.AcceleratorState._reset_state(True)
    yield
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.fixture
def smollm():
    return transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)


@pytest.fixture(scope="session")
def public_data():
    """A folder of public datasets that are not in the repository; see docs/contributing.md."""
    if not Path(folder := os.environ.get("PACKING_TEST_DATA", "-")).is_dir():
        pytest.skip("PACKING_TEST_DATA is not set")
    return Path(folder)
