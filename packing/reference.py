"""The one answer to "is this what the example gets alone?": same, different, or cannot tell.

Two correct runs never agree to the last bit, because they add their numbers in another order. The gap depends on the
model, the example's length and the precision: from 1e-7 of the logits' spread to more than all of it. So the noise is
measured, not assumed. The correct run is repeated with fresh rounding errors, and a result is different only if it is
much further off than that rerun. If the noise is so large that it could hide a leak, the answer is "cannot tell".

`compare` is that rule. The probe, the self-check, the detector and the app all use it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .models import internals
from .models.anatomy import has_experts
from .models.devices import input_device, uses_tf32
from .models.experiments import preserved

_MARGIN = 4  # the tolerance is this many times the noise
_SMALLEST_TOLERANCE = 2e-5
_USELESS_TOLERANCE = 0.5  # above this, even an obvious leak could pass for noise
_VISIBLE_ERROR = 0.25  # an error that a reader would notice in a plot
_HUGE_ERROR = 1e9  # stands for NaN, and for a result of the wrong shape
_SHORT_EXAMPLE = 16  # tokens
_TOKENS_FOR_A_MEDIAN = 4
_FEW_VALUES = 8  # a token with so few values has no useful spread, so its largest value is the scale
_PIECE = 1024  # terms of a long sum that are added at a time
_PRODUCTS = frozenset(
    {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d"}
    | {"grouped_mm", "scaled_dot_product_attention"}
)
_LONG_SUMS = frozenset({"backward", "cross_entropy", "log_softmax"})
_ANGLES = frozenset({"cos", "sin", "polar"})


class Answer(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    CANNOT_TELL = "cannot tell"  # nothing stood out, but the noise could hide a fault


@dataclass(frozen=True)
class Comparison:
    """One entry for each token, in the units of `token_errors`."""

    errors: np.ndarray
    noise: np.ndarray  # the errors of a rerun that is known to be correct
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
    def answer_for_gradients(self) -> Answer:
        """In half precision, rounding may move a deep model's gradients by a third. Much closer ones are the same."""
        return replace(self, noise=np.minimum(self.noise, self.errors)).answer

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


def compare(found: Tensor, wanted: Tensor, noise: Iterable[np.ndarray] = (), *, measure: bool = False) -> Comparison:
    """Judge a result against the correct one. Axis 0 of both counts the tokens.

    Args:
        noise: the `token_errors` of correct reruns, such as a `Noise`. A rerun costs a pass through the model, so one
            is taken only while the result still looks different.
        measure: take the first rerun in any case, to learn whether the noise could hide a fault.
    """
    errors, reruns = token_errors(found, wanted), iter(noise)
    rounding = torch.finfo(wanted.dtype).eps / 2 if wanted.is_floating_point() else 0.0
    measured = [np.array([rounding]), *islice(reruns, int(measure))]
    while (comparison := _judge(errors, measured)).differs.any() and (rerun := next(reruns, None)) is not None:
        measured.append(rerun)
    return comparison


def _judge(errors: np.ndarray, noise: list[np.ndarray]) -> Comparison:
    """A token's error may be four times the worst noise, and the median error four times the median noise."""
    noisiest = max(noise, key=lambda run: float(np.median(run)))
    tolerance = max(_MARGIN * max(float(run.max()) for run in noise), _SMALLEST_TOLERANCE)
    median_tolerance = max(_MARGIN * float(np.median(noisiest)), _SMALLEST_TOLERANCE)
    if len(errors) >= _TOKENS_FOR_A_MEDIAN and np.median(errors) > median_tolerance:
        tolerance = median_tolerance  # most tokens are off, so a few noisy ones must not raise the tolerance
    return Comparison(errors, np.resize(noisiest, len(errors)), np.full(len(errors), tolerance), errors > tolerance)


def is_same_number(found: float, wanted: float, dtype: torch.dtype, reruns: Sequence[float] = ()) -> bool:
    """`compare` for one number, such as a loss, that was rounded to `dtype`. `reruns` are other correct values.

    >>> is_same_number(3.01, 3.0, torch.bfloat16), is_same_number(3.01, 3.0, torch.float32)
    (True, False)
    """
    result, right, *others = torch.tensor([found, wanted, *reruns], dtype=torch.float64)[:, None]
    noise = [np.array([torch.finfo(dtype).eps / 2]), *(token_errors(other, right) for other in others)]
    return not compare(result, right, noise).differs.any()


class Noise:
    """The errors of up to `most` reruns of a correct computation. Each is made when first needed, and remembered."""

    def __init__(self, wanted: Tensor, rerun: Callable[[], Tensor], most: int) -> None:
        self._wanted, self._rerun, self._most = wanted, rerun, most
        self._measured: list[np.ndarray] = []

    def __iter__(self) -> Iterator[np.ndarray]:
        for seed in range(self._most):
            if seed == len(self._measured):
                with OtherRounding(seed):
                    result = self._rerun()
                self._measured.append(token_errors(result, self._wanted))
            yield self._measured[seed]


def most_reruns(model: Any, tokens: int) -> int:
    """Rounding sends a token to another expert in only some runs. A short example has few values to measure on."""
    if has_experts(model):
        return 16
    return 2 if tokens <= _SHORT_EXAMPLE else 1


def token_errors(found: Tensor, wanted: Tensor) -> np.ndarray:
    """Each token's distance from `wanted`, relative to how much that token's values vary.

    The scale is at least that of the median token. Axis 0 counts the tokens. NaN gives a huge error.

    >>> token_errors(torch.tensor([[1.0, -1.0], [2.0, -2.0]]), torch.tensor([[1.0, -1.0], [1.0, -1.0]]))
    array([0., 1.], dtype=float32)
    """
    if found.shape != wanted.shape:
        return np.full(len(wanted), _HUGE_ERROR)
    gaps, spreads = [], []
    for found_part, wanted_part in zip(found.detach().split(256), wanted.detach().split(256), strict=True):
        found_part, wanted_part = _as_rows(found_part), _as_rows(wanted_part.to(found.device))
        blocked = wanted_part.abs() > 1e30  # a model may set reserved logits to -inf
        gaps.append(_gap((found_part - wanted_part).masked_fill(blocked, 0)))
        spreads.append(_spread(wanted_part.masked_fill(blocked, 0)))
    gap, spread = torch.cat(gaps), torch.cat(spreads)
    scale = spread.maximum(spread.median()).clamp(min=1e-30)
    return (gap / scale).nan_to_num(_HUGE_ERROR, _HUGE_ERROR).float().cpu().numpy()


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
        if name in _LONG_SUMS:
            with other_order():
                return function(*args, **(kwargs or {}))
        if name in _ANGLES and args and args[-1].is_floating_point():
            args = (*args[:-1], self._nudged(args[-1], torch.finfo(args[-1].dtype).eps))
        result = function(*args, **(kwargs or {}))
        is_custom_kernel = hasattr(function, "overloadpacket") or hasattr(function, "overloads")  # `torch.ops.*`
        is_product = name in _PRODUCTS or is_custom_kernel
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


def other_order() -> AbstractContextManager:
    """Within it, the long sums of fp32 matrix products and of softmax are added up in pieces.

    The loss and a head's backward pass sum over the vocabulary. A kernel that adds those terms one by one loses the
    small ones, and which kernel runs depends on the number of tokens. A rerun in pieces shows how much was lost.
    """

    def in_pieces(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if str(function) == "aten.mm.default" and _is_plain_fp32(args[0], types) and len(args[1]) > _PIECE:
            return sum(map(torch.mm, args[0].split(_PIECE, dim=1), args[1].split(_PIECE)))
        if str(function) == "aten._log_softmax.default" and _is_plain_fp32(args[0], types):
            return args[0] - args[0].logsumexp(args[1], keepdim=True)  # as a chunked loss does
        return function(*args, **kwargs)

    return internals.replacing_operators(in_pieces)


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


class Reference:
    """Runs examples alone on a model, and compares other results with them. It remembers each run.

    The model runs in the mode, and under the autocast, that are in force at the time. Switch dropout off first.

    Args:
        run: an example's token ids, (1, T) -> what is to be compared, (T, ...). By default the model's logits.
    """

    def __init__(self, model: Any, run: Callable[[Tensor], Tensor] | None = None) -> None:
        self.model = model
        self._run = run or partial(_logits, model)
        self._known: dict[tuple[int, ...], tuple[Tensor, Noise]] = {}

    def alone(self, input_ids: Any) -> Tensor:
        """One example's result, (T, ...)."""
        return self._result_and_noise(input_ids)[0]

    def noise(self, input_ids: Any) -> Noise:
        return self._result_and_noise(input_ids)[1]

    def compare(self, found: Tensor, examples: Iterable[Any]) -> Comparison:
        """`found` holds the results of these examples end to end. Each example is given by its token ids."""
        known = [self._result_and_noise(input_ids) for input_ids in examples]
        parts = found.split([len(alone) for alone, _ in known])
        return Comparison.joined(compare(part, *own, measure=True) for part, own in zip(parts, known, strict=True))

    def _result_and_noise(self, input_ids: Any) -> tuple[Tensor, Noise]:
        ids = tuple(torch.as_tensor(input_ids).tolist())
        if ids not in self._known:
            run = partial(_run_alone, self.model, self._run, ids)
            result = run()
            self._known[ids] = result, Noise(result, run, most_reruns(self.model, len(ids)))
        return self._known[ids]


def _run_alone(model: Any, run: Callable[[Tensor], Tensor], ids: tuple[int, ...]) -> Tensor:
    with preserved(model):
        return run(torch.tensor([ids], device=input_device(model))).detach()


@torch.no_grad()
def _logits(model: Any, input_ids: Tensor) -> Tensor:
    return model(input_ids=input_ids, use_cache=False)[0][0]
