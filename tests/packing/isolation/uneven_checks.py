"""Two gloo ranks whose calls are of different kinds, so that only one wants a check. For torchrun."""

import warnings
from datetime import timedelta

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

import packing
from packing.models.random_models import tiny_config, tiny_model
from tests.packing.isolation.sharded import shard
from tests.support import error, make_family, padded, run_alone


class AveragesItsLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **inputs):
        output = super().forward(input_ids, labels=labels, **inputs)
        if labels is not None:
            distributed.all_reduce(output.loss.detach().clone())
        return output


def train(model, wrap, rank):
    """Returns the number of packed calls."""
    family = make_family()[rank:]
    wanted = run_alone(model, family)[0]
    wrapped = wrap(packing.autopack(model))
    for side in ("right", "left" if rank else "right", "right" if rank else "both"):
        batch = padded(family, side)
        output = wrapped(**batch)
        output.loss.backward()
        assert error(output.logits[batch["attention_mask"].bool()], wanted) < 1e-4
    return packing.explain(model).totals.packed_calls


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, mesh, ddp = distributed.get_rank(), init_device_mesh("cpu", (2,)), torch.nn.parallel.DistributedDataParallel
    assert train(tiny_model("gpt2", num_hidden_layers=2), ddp, rank) == 3
    assert train(tiny_model("gpt2", num_hidden_layers=2), lambda model: shard(model, mesh), rank) == 3
    torch.manual_seed(0)
    assert train(AveragesItsLoss(tiny_config("llama", num_hidden_layers=1)).eval(), ddp, rank) == 0
    distributed.destroy_process_group()
