from functools import partial

import torch

import packing
from packing.core.segments import Segments
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES

naive, positions, block = (RECIPES[name].collate for name in ("naive", "positions_no_cache", "positions_4d_mask"))
check = partial(packing.check, max_length=64)  # for faults that need no distance, so that the tests are quick


def llama(**options):
    return tiny_model("llama", **{"num_hidden_layers": 2, **options})


def codes(report):
    return [found.code for found in report.findings]


def segments(features):
    return Segments([len(feature["input_ids"]) for feature in features])


def changed(base, **changes):
    """A collator: `base`, with each named input replaced by `change(batch, features)`, or removed by None."""

    def collate(features):
        batch = base(features)
        batch.update({name: change and change(batch, features) for name, change in changes.items()})
        return {name: value for name, value in batch.items() if value is not None}

    return collate


def shift(batch, _):
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
