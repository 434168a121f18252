"""Seeing a dependence on the row's length that would only change the numbers in a long row.

Llama 4's temperature is 1 for the first 8,191 tokens, and dynamic RoPE is plain RoPE up to the trained
length, so a short trial cannot measure either. It can see the operations: row indices that become
floating-point values, and position ids that are reduced to a single number.
"""

from typing import Any

import torch
from torch import Tensor

from ...models.trees import tensors
from ...segments import Segments
from ..running.call import Passthrough
from ..running.mixing import MixWatch, value_inputs
from ..running.scopes import current_scope
from .axes import is_row_index


class RowWatch(MixWatch):
    def __init__(self, segments: Segments) -> None:
        super().__init__()
        self._positions = torch.from_numpy(segments.position_ids)
        self._from_row_index: dict[int, Tensor] = {}  # holding each tensor keeps its id unique
        self.uses_row_index = False
        self.uses_longest = False

    @property
    def reason(self) -> str | None:
        if self.uses_longest:
            return "it depends on the longest example in the row"
        return "it depends on a token's index in the row" if self.uses_row_index else super().reason

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        name = getattr(function, "__name__", "")
        on_one_segment = isinstance(current_scope(), Passthrough)
        outputs = list(tensors(result).values())
        if not outputs or on_one_segment:
            return result
        inputs = list(tensors((args, kwargs)).values())
        if name != "split" and outputs[0].numel() == 1 and any(map(self._is_positions, inputs)):
            self.uses_longest = True
        derived = any(map(self._comes_from_row_index, inputs if name == "embedding" else value_inputs(name, inputs)))
        for output in outputs:
            if derived or is_row_index(output, len(self._positions)):
                self.uses_row_index |= output.is_floating_point()
                self._from_row_index[id(output)] = output
        return result

    def _comes_from_row_index(self, tensor: Tensor) -> bool:
        return id(tensor) in self._from_row_index or is_row_index(tensor, len(self._positions))

    def _is_positions(self, tensor: Tensor) -> bool:
        return tensor.shape[-1:] == self._positions.shape and bool((tensor.cpu() == self._positions).all())
