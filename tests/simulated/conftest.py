"""These tests run on the simulated accelerator of tests/simulator, by `make test-simulated`."""

import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def sim():
    """`torch.sim`, as new. An operator that a real accelerator would refuse fails the test, even if it was caught."""
    backend = torch.sim
    limit = backend.limit
    gc.collect()
    backend.peak = backend.allocated
    yield backend
    backend.behave_like("cuda")
    backend.limit, backend.has_bf16 = limit, False
    faults, backend.faults = backend.faults, []
    assert not faults


@pytest.fixture(params=["cuda", "mps"])
def either_kind(request, sim):
    sim.behave_like(request.param)
