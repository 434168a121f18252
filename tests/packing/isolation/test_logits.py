"""After `autopack`, the logits of a step are copied to the batch's shape only if someone reads them."""

import io

import accelerate
import pytest
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import packing
from packing.models.random_models import tiny_model
from tests.support import error, gradients, make_family, padded

BATCH = padded(make_family())
REAL = BATCH["attention_mask"].bool()
VOCABULARY = 1000


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        output = function(*args, **(kwargs or {}))
        self.size = max(self.size, output.numel() if torch.is_tensor(output) else 0)
        return output


@pytest.fixture(scope="module")
def models():
    plain, packed = (tiny_model("llama", vocab_size=VOCABULARY, num_hidden_layers=1) for _ in range(2))
    return plain, packing.autopack(packed)


def test_a_step_under_mixed_precision_makes_no_copy_until_one_is_read(fresh_accelerate):
    model = packing.autopack(tiny_model("llama", vocab_size=VOCABULARY))
    model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    with LargestTensor() as largest:
        output = model(**BATCH)
        output.loss.backward()
        assert largest.size < REAL.numel() * VOCABULARY
        assert output.logits.dtype == torch.float32 and output.logits.shape == (*REAL.shape, VOCABULARY)
        output.logits.argmax(-1)
        assert largest.size == REAL.numel() * VOCABULARY


def test_nor_does_a_step_under_ddp_that_looks_for_unused_parameters(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = packing.autopack(tiny_model("llama", vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1))
        wanted = gradients(model, model(**BATCH).loss)
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        with LargestTensor() as largest:
            found = gradients(model, parallel(**BATCH).loss)
    finally:
        distributed.destroy_process_group()
    assert largest.size < REAL.numel() * VOCABULARY and error(found, wanted) < 1e-5


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        return values * values

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def written_through_a_view(logits):
    logits[..., :5] = 0
    return Square.apply(logits.float())


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return logits * torch.load(io.BytesIO(file.getvalue())).detach()


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits.log_softmax(-1),
        lambda logits: logits.double().float(),
        lambda logits: logits.clone().mul_(2) + logits,
        lambda logits: Square.apply(logits.div_(2)),
        written_through_a_view,
        lambda logits: checkpoint(torch.sin, logits, use_reentrant=True),
        lambda logits: logits * torch.tensor(logits),
        lambda logits: logits * torch.tensor(logits.tolist()),
        lambda logits: logits * torch.from_numpy(logits.detach().numpy()),
        lambda logits: logits * (logits.data_ptr() == logits[0].data_ptr() and "tensor" in repr(logits).lower()),
        lambda logits: torch.compile(torch.sin, backend="aot_eager")(logits),
        saved_and_loaded,
    ],
)
def test_they_are_an_ordinary_tensor_to_whoever_reads_them(models, use):
    results = []
    for model in models:
        output = model(**BATCH)
        used = use(output.logits)[REAL]
        results.append((used, gradients(model, output.loss + used.square().mean())))
    assert max(map(error, results[1], results[0])) < 1e-4


def test_the_loss_sees_logits_that_a_hook_changed_in_place(models):
    losses = []
    for model in models:
        with model.lm_head.register_forward_hook(lambda _, __, logits: logits.mul_(3)):
            losses.append(model(**BATCH).loss)
    assert error(*losses) < 1e-5


@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_a_label_outside_the_vocabulary_raises_as_on_the_untouched_model(models, label):
    labels = BATCH["labels"].clone()
    labels[0, 3] = label
    for model in models:
        with pytest.raises(IndexError):
            model(**BATCH | {"labels": labels})
