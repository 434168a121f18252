"""The simulated device has what real ones have, and `models/devices` knows its way around both kinds."""

import pytest
import torch

import packing
from packing.cli import main
from packing.core.batch import to_device
from packing.core.collate import pad
from packing.measure import arms
from packing.models import devices
from packing.models.random_models import tiny_model
from packing.reference import other_order
from tests.support import make_features

SIM = torch.device("sim")


def test_the_simulator_refuses_what_a_real_device_would(sim):
    ones = torch.ones(3, device=SIM)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(TypeError, match="float64"):
        ones.double()
    assert len(sim.faults) == 2
    sim.faults.clear()


def test_auto_takes_the_accelerator_and_a_dtype_that_is_native_there(sim):
    assert devices.pick_device() == SIM and devices.pick_device("sim:0").type == "sim"
    assert devices.pick_dtype("auto", SIM) == torch.float32  # it only emulates bf16
    sim.has_bf16 = True
    assert devices.pick_dtype("auto", SIM) == torch.bfloat16
    sim.behave_like("mps")
    assert (devices.pick_dtype("auto", SIM), devices.device_name(SIM)) == (torch.float32, "SIM")


@pytest.mark.parametrize("name", ["sim:1", "mps", "xpu", "rocm", "cuda:0"])
def test_a_device_that_is_not_here_is_refused_with_those_that_are(name, capsys):
    assert main(["bench", "--device", name]) == 2
    assert f"There is no {name} device here. Use sim:0 or cpu." in capsys.readouterr().err


def test_the_clock_times_the_work_and_not_its_launch(sim, either_kind, monkeypatch):
    model, batch = tiny_model("llama").to(SIM), to_device(pad(make_features([5, 9])), SIM)
    monkeypatch.setattr(arms.time, "perf_counter", lambda: sim.done)  # a second for each operator
    torch.ones(3, device=SIM).exp()  # earlier work, which is still in the queue
    before = sim.launched
    assert arms.seconds_for(model, [batch]) == sim.launched - before


def test_free_and_peak_memory(sim, either_kind):
    sim.limit = sim.allocated + 10_000
    weight = torch.ones(1000, device=SIM, requires_grad=True)
    assert devices.free_memory(SIM) == 6000
    with devices.peak_memory(SIM, [weight]) as peak:
        weight.exp()
    assert peak() == 4000
    with pytest.raises(RuntimeError) as raised:
        torch.ones(2000, device=SIM)
    assert devices.is_out_of_memory(raised.value)


def test_a_checkpoint_that_does_not_fit_the_device_is_refused_before_it_loads(sim, either_kind, tmp_path, capsys):
    tiny_model("llama").save_pretrained(tmp_path)
    sim.limit = sim.allocated + 1000
    assert main(["check", str(tmp_path)]) == packing.cli.FAILED and "is too large: its" in capsys.readouterr().err


def test_the_noise_of_long_sums_is_measured_on_the_device_too():
    logits = 5 * torch.randn(4, 50_000, generator=torch.Generator().manual_seed(0))
    with other_order():
        on_cpu, on_device = (logits.to(device).log_softmax(-1).cpu() for device in ("cpu", "sim"))
    assert torch.equal(on_cpu, on_device) and not torch.equal(on_cpu, logits.log_softmax(-1))
