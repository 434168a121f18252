import gc
import os
import warnings
from collections import defaultdict
from pathlib import Path

import accelerate
import hypothesis
import pytest
import torch
import transformers

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other tests, so it starts quickly and needs neither the app nor a browser."""
    if collection_path.name in ("simulator", "as_on_windows") or (
        collection_path.name == "simulated" and not hasattr(torch, "sim")
    ):
        return True
    if config.getoption("markexpr") == "gpu" and collection_path.is_file():
        return collection_path.name != "test_gpu.py"
    if config.getoption("markexpr") == "gpu" and collection_path.name == "browser":
        return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`sample(*ids, every=n)` keeps the cases with those ids and every nth one. The others become `slow`."""
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sample"):
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        sample = cases[0].get_closest_marker("sample")
        spaced = cases[:: sample.kwargs["every"]] if "every" in sample.kwargs else []
        for case in cases:
            if case not in spaced and case.callspec.id not in sample.args:
                case.add_marker("slow")


def pytest_collection_finish():
    """torch, transformers and Gradio leave a million objects, which every full garbage collection would walk."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and these tests have hundreds


@pytest.fixture(autouse=True)
def seeded():
    """So that a test's random weights do not depend on which tests ran before it."""
    torch.manual_seed(0)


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
def quick_bf16():
    """Multiply bf16 matrices as a GPU does: add up in fp32, and round once.

    A CPU without bf16 instructions is some 20 times slower on its own way, too slow for a real model.
    """

    def upcast(multiply):
        def kernel(*matrices, **options):
            dtype = matrices[0].dtype
            if all(matrix.dtype == torch.bfloat16 for matrix in matrices):
                matrices = [matrix.float() for matrix in matrices]
            return multiply(*matrices, **options, out=matrices[0].new_empty(0)).to(dtype)  # `out` avoids this kernel

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", upcast(torch.mm), "CPU")
        library.impl("addmm", upcast(torch.addmm), "CPU")
        yield


@pytest.fixture
def smollm():
    return transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)


@pytest.fixture(scope="session")
def public_data():
    """A folder of public datasets that are not in the repository; see docs/contributing.md."""
    if not Path(folder := os.environ.get("PACKING_TEST_DATA", "-")).is_dir():
        pytest.skip("PACKING_TEST_DATA is not set")
    return Path(folder)
