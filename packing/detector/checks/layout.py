"""Is every token in the batch, is each example in one piece, and do the offsets say so?"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...errors import count
from ..catalogue import finding
from ..data.locate import Located, locate
from ..data.rows import Example
from ..data.targets import BatchTargets
from ..report import Finding
from ..results import Result


def check_layout(batch: Mapping[str, Any], examples: list[Example]) -> Result:
    found = locate(batch, examples)
    targets = BatchTargets(batch, found, examples)
    needs_last_token = targets.given is not None and not targets.come_shifted  # as an input, it predicts nothing
    findings, lost, split = [], [], []
    for example, places in enumerate(found.places):
        needed = places if needs_last_token else places[:-1]
        lost += [(example, position) for position in np.flatnonzero(needed < 0).tolist()]
        if len(set((places[places >= 0] // found.width).tolist())) > 1:
            split.append((example, len(found.intact(example))))
    if lost:
        total = sum(map(len, found.places))
        findings.append(finding("tokens_lost", f"{len(lost):,} of {total:,} tokens are missing.", tokens=lost))
    if split:
        findings.append(finding("example_split", f"This happened to {count(len(split), 'example')}.", tokens=split))
    return Result("layout", findings or _offset_faults(batch, found))


def _offset_faults(batch: Mapping[str, Any], found: Located) -> list[Finding]:
    starts = sorted(int(places[0]) for places in found.places if places[0] >= 0)
    inside = set(np.flatnonzero(found.positions > 0).tolist())
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"):
        if batch.get(name) is not None:
            offsets = torch.as_tensor(batch[name]).flatten().tolist()
            if offsets[-1] != found.ids.size or set(starts) - set(offsets) or inside & set(offsets):
                evidence = f"{name} is {_shown(offsets)}; the examples start at {_shown(starts)}"
                return [finding("offsets", f"{evidence} in {found.ids.size:,} tokens.")]
    longest = int(found.positions.max()) + 1
    for name in ("max_length_q", "max_length_k"):
        if batch.get(name) is not None and int(batch[name]) < longest:
            return [finding("offsets", f"{name} is {int(batch[name]):,}, and an example has {longest:,} tokens.")]
    return []


def _shown(numbers: list[int]) -> str:
    return np.array2string(np.array(numbers), separator=", ", threshold=12, formatter={"int": str})
