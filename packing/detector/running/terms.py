"""Taking a loss apart into the terms that were added to make it, such as a cross-entropy and a z-loss."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .observe import Graph


class Terms(TorchFunctionMode):
    """Within it, each sum or difference of two scalars with gradients is remembered."""

    def __init__(self) -> None:
        super().__init__()
        self._operands: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_sum = name.strip("_") in ("add", "sub", "iadd", "isub") and len(args) == 2
        if not is_sum or not all(torch.is_tensor(each) and each.numel() == 1 and each.requires_grad for each in args):
            return function(*args, **(kwargs or {}))
        first, second = (each.clone() for each in args)  # nodes of their own, which nothing changes in place
        self._operands += [first, second]
        total = function(first.clone(), second, **(kwargs or {}))
        is_in_place = name in ("add_", "sub_", "__iadd__", "__isub__")
        return args[0].copy_(total) if is_in_place else total

    def of(self, graph: Graph) -> list[Tensor]:
        """Each term times its coefficient, without the experts' auxiliary loss. Else the loss as one term."""
        assert graph.loss is not None
        operands, self._operands = self._operands, []
        auxiliary = [each for each in [graph.auxiliary_loss] if each is not None and each.requires_grad]
        terms = []
        for index, operand in enumerate(operands if graph.loss.requires_grad else []):
            [coefficient] = _gradients(graph.loss, [operand])
            is_made_of_others = any(each is not None for each in _gradients(operand, operands[:index] + auxiliary))
            if coefficient is not None and not is_made_of_others:
                terms.append(coefficient * operand)
        total = sum(term.sum() for term in terms)  # a mean over no targets is NaN, and counts as 0
        adds_up = terms and torch.isclose(torch.as_tensor(total).nan_to_num(), graph.loss.nan_to_num()).all()
        return terms if adds_up else [graph.loss]


def _gradients(output: Tensor, inputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return torch.autograd.grad(output, inputs, retain_graph=True, allow_unused=True) if inputs else ()
