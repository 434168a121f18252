"""The steps that are counted, and the targets for their counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

import packing
from packing.core.batch import Batch, to_device
from packing.core.collate import pad
from packing.isolation.attention import choose
from packing.isolation.probe import adopt
from packing.isolation.state import ISOLATION
from packing.measure.throughput import made_up_features
from packing.models.random_models import tiny_model
from tests.harness.host_counter import Counts, StepCounter
from tests.harness.llama import llama_1b

CAPACITY, PREFIX = 8192, 1000


def count_steps() -> dict[str, Counts]:
    """Forward and backward, on a row's worth of GSM8K-like examples. The last step has a shared prefix."""
    stock = llama_1b("meta")
    unrelated = made_up_features(stock, "gsm8k", CAPACITY, rows=1, prefix=0)
    related = made_up_features(stock, "gsm8k", CAPACITY, rows=1, prefix=PREFIX)
    with _on_a_hopper_gpu():
        return {
            "stock": _count(stock, pad(related)),
            "isolate": _count(_prepared(packing.isolate), packing.collate(unrelated)),
            "nothing shared": _count(_prepared(packing.autopack), pad(unrelated)),
            "sharing": _count(_prepared(packing.autopack), pad(related)),
        }


def against_targets(steps: dict[str, Counts]) -> list[tuple[str, float, float]]:
    """Each figure's name, its value, and the most that it may be."""
    sharing = steps["sharing"]
    packed = [counts for name, counts in steps.items() if name != "stock"]
    moved = steps["nothing shared"].bytes_moved.total() / steps["isolate"].bytes_moved.total()
    return [
        ("operators, sharing", sharing.operators.total(), 4350),
        ("Python custom operators", max(counts.custom_operators for counts in packed), 0),
        ("Python calls, sharing, over the stock model's", sharing.python_calls / steps["stock"].python_calls, 2),
        ("bytes moved with nothing shared, over isolate's", moved, 1.01),
        ("waits for the device", max(counts.waits for counts in packed), 1),
    ]


@contextmanager
def _on_a_hopper_gpu() -> Iterator[None]:
    """With PyTorch's own kernel, which is the only one that takes meta tensors."""
    with (
        patch.object(choose, "gpu_capability", lambda device: (9, 0) if device.type == "meta" else None),
        patch.object(choose, "fault_of", lambda *_: None),  # a proof needs values
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
        patch.object(torch, "is_autocast_enabled", lambda *_: False),  # it does not know the meta device
    ):
        yield


def _prepared(prepare: Any) -> Any:
    """Experiments and checks need values, so the model gets the policy that a tiny Llama's gave."""
    model = prepare(llama_1b("meta"), kernel="torch_varlen", check=False)
    adopt(vars(model)[ISOLATION], vars(prepare(tiny_model("llama")))[ISOLATION].policy)
    return model


def _count(model: Any, batch: Batch) -> Counts:
    model.train()
    with StepCounter() as counter:
        batch = to_device(batch, "meta")
        model(**batch).loss.backward()  # the first step loads and caches things
        model.zero_grad()
        with counter.counting() as counts:
            model(**batch).loss.backward()
    return counts
