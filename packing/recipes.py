"""The right and the wrong ways to feed a model a packed row. The app, detector and benchmark share them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from .core.batch import Batch, additive_mask
from .core.collate import collate
from .core.labels import Feature
from .core.segments import Segments
from .isolation.install import temporarily_isolated


@dataclass(frozen=True)
class Recipe:
    title: str
    code: str  # the call, as its user would write it
    inputs: tuple[str, ...]  # what it passes besides tokens and labels
    isolates: bool = False

    def collate(self, features: Sequence[Feature], dtype: torch.dtype = torch.float32) -> Batch:
        """`dtype` is that of an additive mask, which must match the model's."""
        full = collate(features)
        segments = Segments(full["cu_seq_lens_q"].diff().numpy())
        if "boundaries" in self.inputs:
            return full
        batch = {"input_ids": full["input_ids"], "labels": full["labels"]}
        if not self.inputs:  # whoever forgets the boundaries forgets them in the labels too
            labels = [torch.as_tensor(feature.get("labels", feature["input_ids"])) for feature in features]
            batch["labels"] = torch.cat(labels)[None]
        if "positions" in self.inputs:
            batch["position_ids"] = full["position_ids"]
        if "ones_mask" in self.inputs:
            batch["attention_mask"] = torch.ones_like(full["input_ids"])
        if "block_mask" in self.inputs:
            batch["attention_mask"] = additive_mask(torch.from_numpy(segments.mask())[None, None], dtype)
            batch.setdefault("position_ids", torch.arange(segments.total)[None])
        return {**batch, "use_cache": "cache" in self.inputs}

    @contextmanager
    def applied(self, model: Any) -> Iterator[Callable[[Sequence[Feature]], Batch]]:
        """Set the model up for this recipe for a while, and give the collator to use with it."""
        with temporarily_isolated(model) if self.isolates else nullcontext():
            yield lambda features: self.collate(features, model.dtype)


RECIPES = {
    "naive": Recipe("Naive", "model(input_ids)", ()),
    "positions_ones_mask": Recipe(
        "Positions reset, all-ones mask",
        "model(input_ids, position_ids=reset, attention_mask=ones, use_cache=False)",
        ("positions", "ones_mask"),
    ),
    "positions_default_cache": Recipe(
        "Positions reset, cache on", "model(input_ids, position_ids=reset, use_cache=True)", ("positions", "cache")
    ),
    "mask_only": Recipe("Block-diagonal mask only", "model(input_ids, attention_mask=block_diagonal)", ("block_mask",)),
    "positions_4d_mask": Recipe(
        "Positions reset, block-diagonal mask",
        "model(input_ids, position_ids=reset, attention_mask=block_diagonal)",
        ("positions", "block_mask"),
    ),
    "positions_no_cache": Recipe(
        "Positions reset, no cache", "model(input_ids, position_ids=reset, use_cache=False)", ("positions",)
    ),
    "flattening_collator": Recipe(
        "Flattening collator",
        "model(input_ids, position_ids=reset, cu_seq_lens_q=offsets, seq_idx=..., use_cache=False)",
        ("boundaries",),
    ),
    "isolate": Recipe("packing.isolate", "packing.isolate(model)(**packing.collate(features))", ("boundaries",), True),
}
