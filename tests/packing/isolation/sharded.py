"""FSDP2 on two gloo ranks that hold unequal numbers of examples. A script, for torchrun.

With `all` after the output folder, it runs every architecture.
"""

import json
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import packing
from packing.models.random_models import decoder_architectures, tiny_model
from tests.support import error, make_family, make_features, padded, run_alone

PACKED = [make_features([13, 19, 1, 11]), make_features([44], seed=1)]
PADDED = [make_family(), make_features([9], seed=1)]


def shard(model, mesh):
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    for layer in [*layers[::-1], model]:
        fully_shard(layer, mesh=mesh)
    return model


def errors(architecture, how, mesh):
    """Of this rank's logits, and of the gradient, which is the mean over the ranks."""
    rank, model = distributed.get_rank(), tiny_model(architecture)
    autopacks = how in ("autopack", "a hole on one rank")
    data = PADDED if autopacks else PACKED
    alone = [run_alone(model, features) for features in data]
    if autopacks:
        shard(packing.autopack(model), mesh)
    elif how == "after sharding":
        packing.isolate(shard(model, mesh))
    else:
        shard(packing.isolate(model), mesh)
    if how == "rank 1 had no weights" and rank == 1:
        model._packing_isolation.policy = None
    if how == "checkpointing":
        model.gradient_checkpointing_enable()
        model.train()

    batch = padded(data[rank], "left") if how == "autopack" else packing.collate(data[rank])
    if how == "a hole on one rank":  # in an added row, which has no target
        batch = padded([*data[rank], {"input_ids": [20, 21, 22], "labels": [-100] * 3}])
        batch["attention_mask"][-1, 1] = 1 - rank
    if how == "positions only":
        batch = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
    if how == "its own mask on one rank" and rank == 1:
        mask = torch.ones(44, 44, dtype=torch.bool).tril()
        mask[-1, 0] = False  # for the last token, which has no target
        batch["attention_mask"] = mask[None, None]
    output = model(**batch)
    output.loss.backward()
    logits = output.logits[batch["attention_mask"].bool()][: len(alone[rank][0])] if autopacks else output.logits[0]
    gradients = [torch.zeros(p.shape) if p.grad is None else p.grad.full_tensor() for p in model.parameters()]
    gradient = torch.cat([part.flatten() for part in gradients])
    compared = slice(-1) if how == "its own mask on one rank" else slice(None)
    return max(error(logits[compared], alone[rank][0][compared]), error(gradient, (alone[0][2] + alone[1][2]) / 2))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    ways = ["before sharding", "after sharding", "rank 1 had no weights", "checkpointing", "positions only", "autopack"]
    cases = [(architecture, how) for architecture in ("bloom", "lfm2") for how in ways]
    cases += [("bloom", "a hole on one rank"), ("llama", "its own mask on one rank")]
    cases += [("kolibri1_1", "before sharding")] * ("kolibri1_1" in decoder_architectures())
    if sys.argv[2:]:
        names = [name for name in decoder_architectures() if name != "cpmant"] if sys.argv[2] == "all" else sys.argv[2:]
        cases = [(name, how) for name in names for how in ("before sharding", "autopack")]
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for architecture, how in cases:
        results[f"{architecture}, {how}"] = errors(architecture, how, mesh)
        Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps(results, indent=0))
    distributed.destroy_process_group()
