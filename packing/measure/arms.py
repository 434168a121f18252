"""The ways of batching that a race compares, with the model and the batches of each."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import is_flash_attn_2_available

from ..core.batch import Batch
from ..core.collate import collate, pad
from ..core.errors import PackingError
from ..core.labels import Feature
from ..core.segments import IGNORE, Segments
from ..isolation.install import isolate
from ..models import internals
from ..recipes import RECIPES
from ..steps.api import autopack, explain
from .forecast import in_groups

RowFeatures = list[Feature]
StepRows = list[RowFeatures]


@dataclass(frozen=True)
class Arm:
    title: str
    batching: str  # "capacity", "longest", "grouped", "limit", "same memory", or the name of a recipe
    kernel: str | None = None  # for isolate and autopack, or "flash" for transformers' own flash attention
    autopacks: bool = False
    whole_steps: bool = False


ARMS = {
    "padded_to_capacity": Arm("Padded to capacity", "capacity"),
    "padded_to_longest": Arm("Padded to the longest", "longest"),
    "length_grouped": Arm("Length-grouped", "grouped"),
    "naive": Arm("Packed, naive", "naive"),
    "dense_mask": Arm("Packed, dense mask", "positions_no_cache"),  # transformers' own packed path
    "isolate": Arm("Packed, isolate", "isolate", "auto"),
    "autopack": Arm("autopack(model)", "longest", "auto", autopacks=True),
    "whole_step": Arm("autopack(trainer)", "longest", "auto", autopacks=True, whole_steps=True),
    "padded_same_memory": Arm("Padded, in a packed step's memory", "same memory"),
    "autopack_same_memory": Arm("autopack, in a packed step's memory", "same memory", "auto", autopacks=True),
    "limit": Arm("Limit: equal lengths", "limit"),
    "isolate_flash_attention_4": Arm("isolate, FlashAttention 4", "isolate", "flash_attention_4"),
    "isolate_flash_attention_3": Arm("isolate, FlashAttention 3", "isolate", "flash_attention_3"),
    "isolate_flash_attention_2": Arm("isolate, FlashAttention 2", "isolate", "flash_attention_2"),
    "isolate_torch_varlen": Arm("isolate, PyTorch varlen", "isolate", "torch_varlen"),
    "isolate_sdpa": Arm("isolate, SDPA", "isolate", "sdpa"),
    "transformers_flash": Arm("transformers, flash attention", "flattening_collator", "flash"),
}
MAIN_ARMS = tuple(ARMS)[:6]
JOB_ARMS = ("padded_to_longest", "isolate", "autopack", "whole_step")
BASELINE = "padded_to_longest"
NO_FUSED_KERNEL, OWN_LAYERS = "sdpa by segment", "own layers"


def set_up(model: Any, arm: Arm) -> Any:
    if arm.kernel == "flash":
        if not is_flash_attn_2_available():
            raise PackingError("flash-attn is not installed")
        model.set_attn_implementation("flash_attention_2")
    elif arm.kernel:
        (autopack if arm.autopacks else isolate)(model, kernel=arm.kernel)
    return model


def kernel_of(model: Any, arm: Arm) -> str:
    """The attention kernel of a model that has run in this arm."""
    if arm.kernel in (None, "flash"):
        return internals.attention_implementation(model.config) or ""
    return " + ".join(explain(model).kernels).replace("sdpa", NO_FUSED_KERNEL) or OWN_LAYERS


def batches_of(arm: Arm, steps: list[StepRows], capacity: int) -> list[Batch]:
    """Most arms make one batch of each step's examples. The others deal the same examples out in their own way."""
    if arm.batching in RECIPES:
        return [_packed(arm.batching, step) for step in steps]
    if arm.batching == "limit":
        return [_of_equal_lengths(_examples(step)) for step in steps]
    if arm.batching == "longest":
        return [pad(_examples(step)) for step in steps]

    features = [feature for step in steps for feature in _examples(step)]
    if arm.batching == "capacity":  # every such batch costs the same, so a few stand for all
        groups = in_groups(features, len(steps[0]))[: max(len(steps), 2)]
        return [pad(group, capacity) for group in groups]
    if arm.batching == "same memory":
        return [pad(group) for group in _groups_that_fit(arm, features, len(steps[0]) * capacity)]
    size = -(-len(features) // max(len(steps), 2))  # one batch alone would have nothing to group
    by_length = sorted(features, key=lambda feature: len(feature["input_ids"]))
    return [pad(group) for group in in_groups(by_length, size)]


def _groups_that_fit(arm: Arm, features: list[Feature], most_tokens: int) -> list[list[Feature]]:
    """The examples in order, in batches that send at most this many tokens through the layers."""
    groups: list[list[Feature]] = [[]]
    for feature in features:
        ids = [member["input_ids"] for member in (*groups[-1], feature)]
        computed = Segments.sharing(ids).distinct if arm.autopacks else len(ids) * max(map(len, ids))
        if computed > most_tokens:
            groups.append([])
        groups[-1].append(feature)
    return groups


def _examples(step: StepRows) -> list[Feature]:
    return [feature for row in step for feature in row]


def _packed(recipe: str, step: StepRows) -> Batch:
    """A recipe with offsets takes a step's rows joined into one. The others take them as rows, padded at the end."""
    if "boundaries" in RECIPES[recipe].inputs:
        return collate(_examples(step))
    rows = [RECIPES[recipe].collate(row) for row in step]
    batch = dict(rows[0])
    for name in filter(lambda name: torch.is_tensor(batch[name]), batch):
        filler = IGNORE if name == "labels" else 0
        batch[name] = pad_sequence([row[name][0] for row in rows], batch_first=True, padding_value=filler)
    return batch


def _of_equal_lengths(features: list[Feature]) -> Batch:
    """The same tokens, dealt into as many examples of one length."""
    tokens = collate(features)["input_ids"][0]
    even = tokens[: len(tokens) // len(features) * len(features)].view(len(features), -1)
    return {"input_ids": even, "labels": even, "use_cache": False}


def with_other_lengths(step: StepRows, cut: int) -> StepRows:
    """The same rows, in which each example has lost its last `cut` tokens, but at most a sixteenth of its length."""

    def shortened(feature: Feature) -> Feature:
        length = len(feature["input_ids"])
        kept = length - min(cut, length // 16)
        return {name: values[:kept] for name, values in feature.items()}

    return [[shortened(feature) for feature in row] for row in step]
