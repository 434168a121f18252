"""Noticing that a model's weights have changed in the middle of a step."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ...models import internals

_SAMPLE = 8  # values of each weight


class Weights:
    """The weights as they are now. A write through `.data` is not counted by torch, so a few values are kept too."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if not (weight.is_inference() or weight.is_meta)]
        self._samples = defaultdict(list)  # views, which follow the weights
        for weight in self._weights:
            if type(weight) is nn.Parameter and weight.is_contiguous():
                middle = weight.numel() // 2
                self._samples[weight.device, weight.dtype].append(weight.detach().view(-1)[middle : middle + _SAMPLE])
        self._marks, self._values = self._read_marks(), self._read_values()

    def have_changed(self) -> bool:
        return self._read_marks() != self._marks or not all(map(torch.equal, self._read_values(), self._values))

    def _read_marks(self) -> list[int]:
        return [*internals.write_counts(self._weights), *map(Tensor.data_ptr, self._weights)]

    def _read_values(self) -> list[Tensor]:
        """As bytes, so that NaN equals itself."""
        return [torch.cat(views).view(torch.uint8) for views in self._samples.values()]
