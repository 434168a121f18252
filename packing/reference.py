"""The one answer to "is this what the example gets alone?": same, different, or cannot tell.

Two correct runs never agree to the last bit, because they add their numbers in another order. The size of the
gap depends on the model, the example's length and the precision: from 1e-7 of the logits' spread to more than all
of it. So the noise is measured, not assumed. The example runs alone a second time with new random rounding
errors, and a result is different only if it is much further off than that second run. If the noise is so large
that it could hide a leak, the answer is "cannot tell".
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .devices import autocast, uses_tf32
from .models import internals
from .models.properties import has_experts, input_device
from .models.state import preserved

_MARGIN = 4  # an error counts once it is this many times the noise
_SMALLEST_ERROR = 2e-5  # anything below is rounding, even where no noise was measured
_USELESS_TOLERANCE = 0.5  # with a tolerance above this, even an obvious leak could pass for noise
_VISIBLE_ERROR = 0.25  # an error that a reader would notice in a plot
_SHORT_EXAMPLE = 16  # an example of up to this many tokens is rerun twice, to measure its noise on enough values
_TOKENS_FOR_A_MEDIAN = 4
_FEW_VALUES = 8  # a token with so few values has no useful spread, so its largest value is the scale
_PIECE = 1024  # terms of a long sum that `OtherOrder` adds at a time
_SKETCH_SIDE = 16
_SKETCH_CHUNK = 1 << 22  # values of a gradient that are widened to fp32 at a time

_PRODUCTS = frozenset(
    {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d"}
    | {"grouped_mm", "scaled_dot_product_attention"}
)
_ANGLES = frozenset({"cos", "sin", "polar"})


class Answer(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    CANNOT_TELL = "cannot tell"  # nothing stood out, but the noise could hide a fault


@dataclass(frozen=True)
class Comparison:
    """One entry for each token, in the units of `token_errors`."""

    errors: np.ndarray
    noise: np.ndarray  # the errors of a second run that is known to be correct
    tolerance: np.ndarray
    differs: np.ndarray  # true where the error is more than noise

    @property
    def answer(self) -> Answer:
        if self.differs.any():
            return Answer.DIFFERENT
        if _MARGIN * np.median(self.noise) > _USELESS_TOLERANCE:
            return Answer.CANNOT_TELL
        # Coarse rounding hides errors from the median, so also check the 90th percentile.
        if np.quantile(np.maximum(self.errors, self.noise), 0.9) > _USELESS_TOLERANCE:
            return Answer.CANNOT_TELL
        return Answer.SAME

    @property
    def answer_token_by_token(self) -> Answer:
        """The answer for a plot of the tokens' errors. A visible error turns "same" into "cannot tell"."""
        if self.answer is Answer.SAME and self.errors.max() > _VISIBLE_ERROR:
            return Answer.CANNOT_TELL
        return self.answer

    @classmethod
    def joined(cls, parts: Iterable["Comparison"]) -> "Comparison":
        columns = zip(*((part.errors, part.noise, part.tolerance, part.differs) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


def token_errors(found: Tensor, wanted: Tensor) -> np.ndarray:
    """Each token's distance from `wanted`, relative to how much that token's values vary.

    The scale is at least that of the median token. Axis 0 counts the tokens. NaN gives a huge error.

    >>> token_errors(torch.tensor([[1.0, -1.0], [2.0, -2.0]]), torch.tensor([[1.0, -1.0], [1.0, -1.0]]))
    array([0., 1.], dtype=float32)
    """
    gaps, spreads = [], []
    for found_part, wanted_part in zip(found.detach().split(256), wanted.detach().split(256), strict=True):
        found_part, wanted_part = _as_rows(found_part), _as_rows(wanted_part.to(found.device))
        blocked = wanted_part.abs() > 1e30  # a model may set reserved logits to -inf
        gaps.append(_gap((found_part - wanted_part).masked_fill(blocked, 0)))
        spreads.append(_spread(wanted_part.masked_fill(blocked, 0)))
    gap, spread = torch.cat(gaps), torch.cat(spreads)
    scale = spread.maximum(spread.median()).clamp(min=1e-30)
    return (gap / scale).nan_to_num(1e9, 1e9).float().cpu().numpy()


def _gap(difference: Tensor) -> Tensor:
    """Each row's root mean square. A shift of the whole row changes no prediction, so it counts for a tenth."""
    if difference.shape[1] > _FEW_VALUES:
        difference = difference - 0.9 * difference.mean(1, keepdim=True)
    return difference.square().mean(1).sqrt()


def _spread(values: Tensor) -> Tensor:
    """Each row's standard deviation, without outliers: Pythia's unused tokens lie 1,000 below all the others."""
    if values.shape[1] <= _FEW_VALUES:
        return values.abs().amax(1)
    sample = values[:, :: max(values.shape[1] // 256, 1)]
    low, high = sample.quantile(sample.new_tensor([0.16, 0.84]), dim=1)
    return torch.where(high > low, (high - low) / 2, values.std(1))


def _as_rows(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.reshape(len(tensor), -1).to(torch.promote_types(tensor.dtype, torch.float32))


def judge(errors: np.ndarray, noise: np.ndarray) -> Comparison:
    """Weigh one example's `token_errors` against those of correct runs, which are (T,) or (runs, T).

    They differ if a token's error is over four times the worst noise, or the median error four times the median noise.
    """
    noise = np.atleast_2d(noise)
    tolerance = max(_MARGIN * float(noise.max()), _SMALLEST_ERROR)
    typical_tolerance = max(_MARGIN * float(np.median(noise)), _SMALLEST_ERROR)
    if len(errors) >= _TOKENS_FOR_A_MEDIAN and np.median(errors) > typical_tolerance:
        tolerance = typical_tolerance  # most tokens are off, so a few noisy ones must not raise the tolerance
    return Comparison(errors, noise.max(0), np.full(len(errors), tolerance), errors > tolerance)


def judge_lazily(errors: np.ndarray, *noises: Callable[[], np.ndarray]) -> Comparison:
    """`judge`, measuring no more noise than it must. `noises` go from the cheapest estimate to the deciding one."""
    comparison = judge(errors, np.zeros_like(errors))
    for noise in noises:
        if comparison.answer is Answer.DIFFERENT:
            comparison = judge(errors, noise())
    return comparison


def reruns(rerun: Callable[[int], np.ndarray], experts: bool, first: int = 1) -> list[Callable[[], np.ndarray]]:
    """Ever better measures of the noise, for `judge_lazily`. `rerun` gives the errors of a correct run for a seed.

    Rounding can send a token to another expert, which is no fault. It does so only in some runs, so with `experts`
    there are more of them.
    """
    remembered = cache(rerun)
    counts = [first, 4, 8, 16] if experts else [first]
    return [partial(lambda runs: np.stack([remembered(seed) for seed in range(runs)]), runs) for runs in counts]


def judge_gradients(errors: np.ndarray, *noises: Callable[[], np.ndarray]) -> Comparison:
    """`judge_lazily` for the `token_errors` of two stacks of `sketch`es, with one entry for each parameter.

    In half precision, rounding alone can move a deep model's gradients by a third, which would mean "cannot tell".
    Gradients that are much closer than that are clearly the same, so the noise is capped at their errors.
    """
    comparison = judge_lazily(errors, *noises)
    return replace(comparison, noise=np.minimum(comparison.noise, errors))


def judge_number(found: float, wanted: float, dtype: torch.dtype, others: Sequence[float] = ()) -> Answer:
    """Compare two sums, such as losses, that were rounded to `dtype`. `others` are other correct values.

    >>> judge_number(3.01, 3.0, torch.bfloat16), judge_number(3.01, 3.0, torch.float32)
    (<Answer.SAME: 'same'>, <Answer.DIFFERENT: 'different'>)
    """
    values = torch.tensor([[found], *([value] for value in others)], dtype=torch.float64)
    error, *noise = token_errors(values, torch.full_like(values, wanted))
    return judge(np.array([error]), np.array([max([torch.finfo(dtype).eps / 2, *noise])])).answer


def sketch(gradient: Tensor) -> Tensor:
    """256 numbers that stand for one parameter's gradient, so that no second copy of the gradients is needed.

    They are fixed random projections. So the sketch of a sum is the sum of the sketches, and sketches lie about as
    far apart as the gradients do. Stack one for each parameter, and compare them with `token_errors`.
    """
    matrix = gradient.to_dense().reshape(-1, gradient.shape[-1] if gradient.ndim else 1)
    left, right = (_signs(size, side, matrix.device) for side, size in enumerate(matrix.shape))
    rows = max(_SKETCH_CHUNK // matrix.shape[1], 1)
    with autocast(matrix.device, None):
        parts = [signs.T @ part.float() for signs, part in zip(left.split(rows), matrix.split(rows), strict=True)]
        return (torch.stack(parts).sum(0) @ right).flatten()


@lru_cache(32)
def _cpu_signs(size: int, seed: int) -> Tensor:
    return torch.randint(2, (size, _SKETCH_SIDE), generator=torch.Generator().manual_seed(seed), dtype=torch.int8)


def _signs(size: int, seed: int, device: torch.device) -> Tensor:
    return _cpu_signs(size, seed).to(device).float() * 2 - 1


class OtherRounding(TorchFunctionMode):
    """Within `with OtherRounding():`, each matrix product and rotary angle gets a fresh rounding error.

    The error has the size of the precision in which that operation really ran, so autocast, TF32 and quantised
    layers need no special care. Gradients flow as usual, and the global random state is not touched.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if name in _ANGLES and args and args[-1].is_floating_point():
            args = (*args[:-1], self._nudged(args[-1], torch.finfo(args[-1].dtype).eps))
        result = function(*args, **(kwargs or {}))
        is_product = name in _PRODUCTS or internals.is_registered_operator(function)
        if is_product and isinstance(result, Tensor) and result.is_floating_point() and result.element_size() > 1:
            return self._nudged(result, _product_error(result))
        return result

    def _nudged(self, tensor: Tensor, size: float) -> Tensor:
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self._seed)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        change = torch.empty_like(tensor, dtype=wide).uniform_(-size, size, generator=self._generators[tensor.device])
        change = change.mul_(tensor.detach()).nan_to_num_(0, 0, 0)
        return tensor + change.to(tensor.dtype)


class OtherOrder(internals.OperatorMode):
    """Within `with OtherOrder():`, the long sums of fp32 matrix products and of softmax are added up in pieces.

    The loss and a head's backward pass sum over the vocabulary. A kernel that adds those terms one by one loses the
    small ones, and which kernel runs depends on the number of tokens. A rerun in pieces shows how much was lost.
    """

    supports_higher_order_operators = True  # such as flex attention, which runs as it is

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.mm.default and _is_plain_fp32(args[0], types) and len(args[1]) > _PIECE:
            return sum(map(torch.mm, args[0].split(_PIECE, dim=1), args[1].split(_PIECE)))
        if function is torch.ops.aten._log_softmax.default and _is_plain_fp32(args[0], types):
            return args[0] - args[0].logsumexp(args[1], keepdim=True)  # as a chunked loss does
        return function(*args, **(kwargs or {}))


def _is_plain_fp32(tensor: Tensor, subclasses: Sequence[type]) -> bool:
    """Not sharded or quantised. A device that is written in Python has a subclass for all its tensors."""
    is_plain = all(kind is type(torch.empty(0, device=tensor.device)) for kind in subclasses)
    return is_plain and tensor.dtype == torch.float32


def _product_error(result: Tensor) -> float:
    """The relative error that a matrix product with this result can have."""
    if result.element_size() == 2:
        return torch.finfo(result.dtype).eps / 2  # summed in fp32, and rounded once
    if result.dtype == torch.float32 and uses_tf32(result.device):
        return torch.finfo(torch.float16).eps  # TF32 keeps as many digits of each factor as fp16 does
    return 8 * torch.finfo(result.dtype).eps  # rounded at every step of the sum


def token_scores(output: Any) -> Tensor:
    """A model output's logits, or the last hidden states of a model without a head."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return output[0]


class Reference:
    """Runs examples alone on a model, and judges other results by them. It remembers each run.

    The model runs in the mode, and under the autocast, that are in force at the time. Switch dropout off first.

    Args:
        run: an example's token ids, (1, T) -> what is to be compared, (T, ...). By default the model's logits.
    """

    def __init__(self, model: Any, run: Callable[[Tensor], Tensor] | None = None) -> None:
        self.model = model
        self._run = run or partial(_logits, model)
        self._experts = has_experts(model)
        self._alone: dict[tuple[int, ...], Tensor] = {}
        self._noise: dict[tuple[tuple[int, ...], int], np.ndarray] = {}  # by example and seed

    def alone(self, input_ids: Sequence[int] | Any) -> Tensor:
        """One example's result, (T, ...)."""
        key = _key(input_ids)
        if key not in self._alone:
            self._alone[key] = self._run_once(key)
        return self._alone[key]

    def noises(self, input_ids: Sequence[int] | Any) -> list[Callable[[], np.ndarray]]:
        """For `judge_lazily`: the `token_errors` of correct runs of this example, (runs, T)."""
        key = _key(input_ids)
        return reruns(partial(self._rerun, key), self._experts, first=2 if len(key) <= _SHORT_EXAMPLE else 1)

    def compare(self, found: Tensor, examples: Iterable[Sequence[int] | Any]) -> Comparison:
        """Judge `found`, (T, ...), which holds the results of these examples' token ids end to end."""
        keys = [_key(input_ids) for input_ids in examples]
        comparisons = []
        for part, key in zip(found.split([len(key) for key in keys]), keys, strict=True):
            errors, noises = token_errors(part, self.alone(key)), self.noises(key)
            comparison = judge(errors, noises[0]())
            comparisons.append(judge_lazily(errors, *noises) if comparison.differs.any() else comparison)
        return Comparison.joined(comparisons)

    def _rerun(self, key: tuple[int, ...], seed: int) -> np.ndarray:
        if (key, seed) not in self._noise:
            wanted = self.alone(key)
            with OtherRounding(seed):
                found = self._run_once(key)
            self._noise[key, seed] = token_errors(found, wanted)
        return self._noise[key, seed]

    def _run_once(self, key: tuple[int, ...]) -> Tensor:
        with preserved(self.model):
            return self._run(torch.tensor([key], device=input_device(self.model))).detach()


@torch.no_grad()
def _logits(model: Any, input_ids: Tensor) -> Tensor:
    return token_scores(model(input_ids=input_ids, use_cache=False))[0]


def _key(input_ids: Any) -> tuple[int, ...]:
    return tuple(torch.as_tensor(input_ids).tolist())
