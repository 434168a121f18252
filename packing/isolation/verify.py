"""Verifying a packed call against the untouched model.

`compare_outputs` is the test itself. `probe` and `cuts` apply it to made-up rows. The *self-check*, `verify_call`,
applies it to a real call, before that call runs:

1. The whole batch runs packed, while `watch` looks for sums along the row and sees what the user's hooks do.
2. The untouched model gets a few of the examples at a time, so it needs no more memory than the packed call. Every
   tensor that it returns must agree with the packed one, within the noise of rounding.
3. The first time, in training, one function of two examples' outputs goes backward through both. Every
   weight's gradient must agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.batch import BOUNDARY_NAMES, LABEL_NAMES, PER_EXAMPLE, BatchContents, HostCopies, is_media, require_contents
from ..core.segments import IGNORE, ramps
from ..models import internals
from ..models.devices import RandomState, accelerators_of, raise_if_out_of_memory
from ..models.experiments import experiment, hooks_replaced, preserved, set_training
from ..models.gradients import GradientSketches, substituted_weights
from ..models.sharding import is_distributed
from ..models.tensors import clone_tensors, gather, tensors
from ..reference import Comparison, OtherRounding, compare, token_errors
from .call import Call, Request, UnsupportedOnAllRanks
from .forward import run_packed, run_unpacked
from .head import LazyLogits
from .state import CheckHistory
from .watch import HOOK_COMPUTES, HookWatch, MixWatch, NoCollectives, TalksToOtherRanks

_MOST_SUBSETS = 4  # in the first check of a kind; each later check takes one
_MOST_RERUNS = 8

Outputs = dict[Any, Tensor]  # by name; axis 0 of each counts tokens, examples or weights


class PackingDiffers(UnsupportedOnAllRanks):
    """The packed result is not that of the untouched model."""


class CannotConfirm(PackingDiffers):
    """Nothing was found wrong with any example's own outputs, but the call as a whole could not be confirmed.

    A padded batch treats that as a difference, since it can run unpacked. A packed row cannot, so it gets a warning.
    """


def compare_outputs(
    packed: Outputs,
    untouched: Outputs,
    rerun: Callable[[], Outputs],
    most_reruns: int,
    noise: dict[Any, list[NDArray]] | None = None,
    on_any_rank: Callable[[Any], bool] = bool,
) -> dict[Any, Comparison]:
    """Compare each output that the two runs do not have bit for bit. One rerun measures the noise of them all.

    Args:
        rerun: computes `untouched` again.
        noise: what earlier calls of this function measured on the same model. It is added to.
        on_any_rank: the ranks of a sharded model must all rerun equally often.
    """
    noise = {} if noise is None else noise
    found = {name: packed.get(name, wanted[:0]) for name, wanted in untouched.items()}
    names = [name for name, wanted in untouched.items() if len(wanted) and not torch.equal(found[name], wanted)]
    for seed in range(most_reruns + 1):
        comparisons = {name: compare(found[name], untouched[name], noise.get(name, ())) for name in names}
        if seed == most_reruns or not on_any_rank(any(each.differs.any() for each in comparisons.values())):
            break
        with OtherRounding(seed):
            again = rerun()
        for name in again.keys() & names:
            noise.setdefault(name, []).append(token_errors(again[name], untouched[name]))
    return comparisons


def verify_call(call: Call, request: Request, history: CheckHistory) -> None:
    """The self-check of `call.mode`. Raises `PackingDiffers`, or whatever the model raises."""
    isolation, check = call.isolation, _SelfCheck(call, request, history)
    with_gradients = torch.is_grad_enabled() and not (history.checks or history.has_checked_gradients)
    try:
        with isolation.lock, experiment(isolation.model, hooks=call.scan.hooks), torch.no_grad():
            check.run(with_gradients)
        if check.doubt:
            raise CannotConfirm(check.doubt)
    except CannotConfirm as doubt:
        if not call.caller_packed:  # a padded batch can simply run unpacked
            raise
        isolation.warn_once(f"A packed row could not be confirmed to match a padded batch, because {doubt}.")

    # In a step, nothing can leak into a micro-batch that is alone or first in its pass. So the next is checked too.
    history.has_checked_gradients |= not call.on_any_rank(check.was_alone_in_pass)
    history.passed_a_check(is_conclusive=call.on_any_rank(not check.was_first_in_pass))


class _SelfCheck:
    def __init__(self, call: Call, request: Request, history: CheckHistory) -> None:
        inputs = {name: value for name, value in call.inputs.items() if name != "output_attentions"}
        if torch.is_tensor(inputs.get("logits_to_keep")):  # it names slots of the whole batch
            del inputs["logits_to_keep"]
        self.call, self.request = replace(call, inputs=inputs), replace(request, compiler=None)
        self.model, self.history = call.isolation.model, history
        self.whole: Outputs = {}  # of the whole batch, packed
        self.was_first_in_pass = self.was_alone_in_pass = False
        self.padding_may_matter = False
        self.doubt: str | None = None  # about an output that belongs to no single example, such as the loss
        self.noise: dict[Any, list[NDArray]] = {}

    def run(self, with_gradients: bool) -> None:
        call = self.call
        room = self._run_whole_batch()
        with_gradients = with_gradients and self._can_take_gradients()
        has_media = any(is_media(name, value) for name, value in call.inputs.items())
        if not call.caller_packed and call.on_any_rank(has_media or self.history.has_active_hooks):
            subset = _whole_batch(call)  # images cannot be divided, and a hook may treat each row differently
            self._compare_values(subset)
            if with_gradients and not has_media:
                self._compare_gradients(subset)
            return
        self._compare_subsets(0 if call.contents.own_masks else room, with_gradients)

    def _run_whole_batch(self) -> int:
        """Packed, and watched. Returns how many slots the untouched model may be given at once."""
        call, mixing, hook_watch = self.call, MixWatch(), HookWatch()
        accelerators = accelerators_of(self.model)
        random_state = RandomState(accelerators)
        with hooks_replaced(call.scan.hooks, hook_watch.call), mixing:
            self.whole, finished = self._packed()

        self.history.has_active_hooks = hook_watch.is_active
        why = mixing.reason
        if hook_watch.keeps_values and not call.caller_packed:
            why = why or "a hook keeps values from the layers, and would get them without the batch's shape"
        if hook_watch.is_active and call.mode.is_served:
            why = why or HOOK_COMPUTES
        if why := call.problem_on_any_rank(why):
            raise PackingDiffers(why)

        if call.on_any_rank(RandomState(accelerators) != random_state):  # dropout with a rate that we could not find
            call.isolation.has_unknown_randomness = True
            set_training(self.model, False)
            self.whole, _ = self._packed()
        assert finished.outcome is not None
        tokens = finished.outcome.computed_tokens
        self.was_first_in_pass, self.was_alone_in_pass = finished.was_first_in_pass, finished.was_alone_in_pass
        return tokens if call.step is None else min(call.contents.segments.total, tokens, call.step.capacity)

    def _can_take_gradients(self) -> bool:
        """False where an extra backward pass would disturb the job, or need more memory than its own."""
        call, isolation = self.call, self.call.isolation
        is_shared = call.in_lockstep or len(isolation.threads) > 1  # with other ranks, or with other threads
        is_being_recomputed = internals.backward_pass_id() != -1
        lost_checkpointing = isolation.has_unknown_randomness and call.scan.checkpointed  # the check is in eval mode
        if is_shared or is_being_recomputed or lost_checkpointing or call.scan.has_backward_hook:
            return False
        return any(weight.requires_grad for weight in self.model.parameters())

    def _compare_subsets(self, room: int, with_gradients: bool) -> None:
        call, checks = self.call, self.history.checks
        groups = _groups_that_fit(call.contents, room)
        if checks or call.in_lockstep:  # every rank must make the same number of passes
            chosen = [(len(groups) // 2 + checks) % len(groups)]
        else:
            chosen = np.unique(np.linspace(0, len(groups) - 1, _MOST_SUBSETS).astype(int)).tolist()
        for index in chosen:
            self._together_or_alone(self._compare_values, groups[index])
        if with_gradients:  # the last two, since nothing can leak into the first example of a row
            self._together_or_alone(self._compare_gradients, max(groups, key=len)[-2:])

    def _together_or_alone(self, compare_on: Callable[[Subset], None], examples: NDArray[np.int64]) -> None:
        """Compare the examples as one padded batch, which is quick.

        Padding may change the untouched model's own result. So if that batch differs, each example alone decides.
        """
        if not self.padding_may_matter:
            try:
                return compare_on(_subset(self.call, examples))
            except CannotConfirm:
                raise
            except PackingDiffers:
                if all(output.ndim == 0 for output in self.whole.values()):  # a mere loss has no part for each example
                    raise
                self.padding_may_matter = True
        for example in np.resize(examples, self.call.largest_on_any_rank(len(examples))):
            compare_on(_subset(self.call, np.array([example]), keeps_padding=False))

    def _compare_values(self, subset: Subset) -> None:
        call, untouched = self.call, self._untouched(subset)
        if call.on_any_rank(untouched.keys() != self.whole.keys()):
            raise PackingDiffers("packing changes which outputs the model returns")
        matches = self._matches(untouched, subset)
        packed = _pick(self.whole, matches, in_call=True)

        # A loss belongs to all the examples of a call, so it needs a packed run of just these.
        losses = [name for name in untouched if name not in matches]
        of_subset = self.whole
        if call.on_any_rank(losses and subset.packed_inputs is not None):
            of_subset, _ = self._packed(subset.packed_inputs)
        packed |= {name: of_subset[name][None] for name in losses}

        def lined_up(outputs: Outputs) -> Outputs:
            return _pick(outputs, matches, in_call=False) | {name: outputs[name][None] for name in losses}

        different = self._different(packed, lined_up(untouched), lambda: lined_up(self._untouched(subset)))
        if call.on_any_rank(different):
            of_examples = [name for name in different if name in matches]
            _, what = next(iter(of_examples or different), (0, "result on another rank"))
            why = f"packing changes the model's {what}"
            if call.on_any_rank(of_examples):
                raise PackingDiffers(why)
            self.doubt = why

    def _compare_gradients(self, subset: Subset) -> None:
        """Of the subset's own outputs in the whole batch. If the model returns only a loss, of the subset's loss."""
        matches = self._matches(self._untouched(subset), subset)
        if self.doubt and not matches:
            return

        def packed() -> Outputs:
            if not matches:
                return self._packed(subset.packed_inputs)[0]
            return _pick(self._packed()[0], matches, in_call=True)

        def untouched() -> Outputs:
            outputs = self._untouched(subset)
            return _pick(outputs, matches, in_call=False) if matches else outputs

        try:
            wanted = self._gradients(untouched)
        except RuntimeError as error:  # the model has no backward pass, which the job may never ask for
            raise_if_out_of_memory(error)
            return
        if self._different(self._gradients(packed), wanted, lambda: self._gradients(untouched)):
            raise PackingDiffers("packing changes the model's gradients")

    def _gradients(self, run: Callable[[], Outputs]) -> Outputs:
        """A sketch of each weight's gradient, for a fixed random sum of the outputs."""
        sketches, generator = GradientSketches(self.model), torch.Generator().manual_seed(0)
        with torch.enable_grad(), substituted_weights(self.model, sketches.receivers):
            total = torch.zeros(())
            for values in run().values():
                factors = torch.randn(values.shape, generator=generator) / max(values.numel(), 1) ** 0.5
                total = total + (values.nan_to_num(0, 0, 0) * factors.to(values.device)).sum().cpu()
            # A module may hold a tensor from the job's own graph, whose backward pass is still to come.
            return {"gradients": sketches.sketch_backward(total, retain_graph=True)}

    def _different(self, packed: Outputs, untouched: Outputs, rerun: Callable[[], Outputs]) -> list[Any]:
        """The names of the outputs that differ."""
        rows = {name: _rows_to_compare(packed[name], wanted) for name, wanted in untouched.items()}

        def chosen(outputs: Outputs) -> Outputs:
            return {name: values[rows[name]] for name, values in outputs.items()}

        comparisons = compare_outputs(
            chosen(packed), chosen(untouched), lambda: chosen(rerun()), _MOST_RERUNS, self.noise, self.call.on_any_rank
        )
        return [name for name, comparison in comparisons.items() if comparison.differs.any()]

    def _matches(self, untouched: Outputs, subset: Subset) -> dict[Any, Match]:
        """For each output that belongs to tokens or to examples."""
        contents, keep = self.call.contents, self.call.inputs.get("logits_to_keep")
        matches = {name: _match(self.whole[name], untouched[name], contents, subset, keep) for name in untouched}
        return {name: match for name, match in matches.items() if match is not None}

    def _packed(self, inputs: dict[str, Any] | None = None) -> tuple[Outputs, Call]:
        """The outputs for these inputs, by default those of the whole call, and the finished call."""
        call = replace(self.call, inputs=clone_tensors(inputs or self.call.inputs), trees={})
        if inputs is not None:
            call.host, call.contents = HostCopies(), require_contents(inputs)
        with self._one_run():
            output = run_packed(call, self.request)
        outputs = _outputs(output, call.contents.shape, call.distinct_logits)
        return outputs, replace(call, hidden=None, logits=None, distinct_logits=None)

    def _untouched(self, subset: Subset) -> Outputs:
        call, request, inputs = self.call, self.request, clone_tensors(subset.inputs)
        if "use_cache" in request.parameters or request.is_stock:
            inputs["use_cache"] = False
        try:
            with self._one_run():
                output = run_unpacked(call.isolation, request.with_inputs(request.accepted(inputs)))
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            if not (call.caller_packed and call.scan.hooks) or call.in_lockstep:
                raise
            raise CannotConfirm("a hook is written for the packed row, and fails on its examples") from error
        return _outputs(output, subset.slots.shape)

    @contextmanager
    def _one_run(self) -> Iterator[None]:
        checks_by_itself = is_distributed() and not self.call.in_lockstep
        torch.clear_autocast_cache()
        try:
            with preserved(self.model), NoCollectives() if checks_by_itself else nullcontext():
                yield
        except TalksToOtherRanks:
            raise CannotConfirm(
                "the model talks to other ranks, so one rank cannot check it; set check=False to trust it"
            ) from None


# A few examples of a call, as a small batch for the untouched model.


_PADDING_KEPT = 2  # slots of padding that are kept beside the examples, so that a loss which reads them shows it


@dataclass(frozen=True)
class Subset:
    """One example in each row."""

    examples: NDArray[np.int64]  # their numbers in the call
    slots: NDArray[np.int64]  # (rows, width): the slot of the call that each place stands for
    real: NDArray[np.bool_]
    inputs: dict[str, Any]  # for the untouched model
    packed_inputs: dict[str, Any] | None  # the same in the caller's form; None if that is the whole call


def _groups_that_fit(contents: BatchContents, room: int) -> list[NDArray[np.int64]]:
    """All the examples, in groups of like length that each fit `room` slots when padded. The longest come first."""
    lengths = contents.segments.lengths
    rest, groups = np.argsort(-lengths, kind="stable"), []
    while len(rest):
        size = max(room // min(lengths[rest[0]] + 2 * _PADDING_KEPT, contents.shape[1]), 1)
        groups.append(np.sort(rest[:size]))
        rest = rest[size:]
    return groups


def _whole_batch(call: Call) -> Subset:
    """A padded batch, unchanged."""
    contents = call.contents
    slots = np.arange(contents.size).reshape(contents.shape)
    return Subset(np.arange(len(slots)), slots, contents.real, dict(call.inputs), None)


def _subset(call: Call, examples: NDArray[np.int64], keeps_padding: bool = True) -> Subset:
    if call.caller_packed:
        return _from_packed_rows(call, examples)
    real, width = call.contents.real, call.contents.shape[1]
    margin = _PADDING_KEPT * keeps_padding
    first, last = np.flatnonzero(real[examples].any(0))[[0, -1]].tolist()
    slots = examples[:, None] * width + np.arange(max(first - margin, 0), min(last + margin + 1, width))
    inputs = _take(call, examples, slots)
    return Subset(examples, slots, real.ravel()[slots], inputs, None if slots.size == real.size else inputs)


def _from_packed_rows(call: Call, examples: NDArray[np.int64]) -> Subset:
    """The untouched model gets them padded on the right."""
    contents, segments = call.contents, call.contents.segments
    lengths, starts = segments.lengths[examples], segments.offsets[examples]
    columns = np.arange(lengths.max())
    real = columns < lengths[:, None]
    slots = contents.slots[starts[:, None] + np.minimum(columns, lengths[:, None] - 1)]

    inputs = _take(call, examples, slots)
    for name, value in inputs.items():
        if name not in ("input_ids", "position_ids") and torch.is_tensor(value) and value.shape[:2] == slots.shape:
            filler = call.inputs.get("ignore_index", IGNORE) if name in LABEL_NAMES else 0
            value[torch.from_numpy(~real).to(value.device)] = filler
    device = next(value.device for value in inputs.values() if torch.is_tensor(value))
    inputs.pop("attention_mask", None)
    if not real.all():
        inputs["attention_mask"] = torch.from_numpy(real).long().to(device)
    if not (contents.own_positions or call.policy.gives_positions):  # they only marked the boundaries
        inputs.pop("position_ids", None)

    packed = _take(call, examples, contents.slots[np.repeat(starts, lengths) + ramps(lengths)][None])
    packed.pop("attention_mask", None)
    if contents.own_masks is not None:  # the subset is then a single example
        inputs["attention_mask"] = packed["attention_mask"] = contents.own_masks[examples[0]]
    return Subset(examples, slots, real, inputs, packed | {"seq_lengths": torch.from_numpy(lengths)})


def _take(call: Call, examples: NDArray[np.int64], slots: NDArray[np.int64]) -> dict[str, Any]:
    shape, count = call.contents.shape, len(call.contents.segments)
    index = torch.from_numpy(slots)

    def part(name: str, value: Any) -> Any:
        if name == PER_EXAMPLE:
            return {column: [values[example] for example in examples] for column, values in value.items()}
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        if name == "position_ids":
            return value.expand(*value.shape[:-2], *shape).flatten(-2)[..., index]
        if value.shape[:2] == shape:
            return value.flatten(0, 1)[index]
        return value[torch.from_numpy(examples)] if len(value) == count else value

    left_out = ("cache_position", *BOUNDARY_NAMES)
    return {name: part(name, value) for name, value in call.inputs.items() if name not in left_out}


# Lining up the outputs of a packed call with those of a subset.


_VALUES_KEPT = 256  # of each token


class Match(NamedTuple):
    """Where the values of a subset's examples are in one output of the whole call, and in that of the subset."""

    in_call: Any
    in_subset: Any


def _outputs(output: Any, shape: tuple[int, ...], distinct_logits: Tensor | None = None) -> Outputs:
    """Each floating-point tensor of a model's output, by its place and its name, with a sample of its values."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    outputs: Outputs = {}
    for path, tensor in tensors(output).items():
        if isinstance(tensor, LazyLogits) and distinct_logits is not None:  # without making the full copy
            tensor = gather(_every_few(distinct_logits), tensor.entries).unflatten(0, shape)
        elif not tensor.is_floating_point():
            continue
        elif tensor.ndim == 2 and len(tensor) == shape[0] * shape[1] > shape[0]:  # router logits
            tensor = _every_few(tensor).unflatten(0, shape)
        elif tensor.ndim == 4 and tensor.shape[1:3] == shape != tensor.shape[:2]:  # Gemma 3n's stacked hidden states
            tensor = _every_few(tensor).movedim(0, 2)
        elif tensor.ndim > 2:
            tensor = _every_few(tensor)
        name = path[0] if path and isinstance(path[0], str) else "output"
        outputs[len(outputs), name] = (tensor.flatten(2) if tensor.ndim > 2 else tensor).clone()
    return outputs


def _every_few(tensor: Tensor) -> Tensor:
    return tensor[..., :: max(tensor.shape[-1] // _VALUES_KEPT, 1)]


def _pick(outputs: Outputs, matches: dict[Any, Match], in_call: bool) -> Outputs:
    return {name: outputs[name][match.in_call if in_call else match.in_subset] for name, match in matches.items()}


def _rows_to_compare(found: Tensor, wanted: Tensor) -> Any:
    """Not those where the untouched model gives NaN, nor those that are 0 in both, as an ignored target's score is."""
    if found.shape != wanted.shape or not wanted.numel():
        return slice(None)
    found, wanted = found.reshape(len(found), -1), wanted.reshape(len(wanted), -1)
    return ~wanted.isnan().any(1) & ((found != 0) | (wanted != 0)).any(1)


def _match(found: Tensor, wanted: Tensor, contents: BatchContents, subset: Subset, logits_to_keep: Any) -> Match | None:
    """None for a loss, and for whatever else belongs to no single example."""

    def has_slots(tensor: Tensor, shape: tuple[int, ...]) -> bool:
        """It may lack the first slot, as next-token scores do, or hold only the last few."""
        widths = (shape[1], shape[1] - 1, min(logits_to_keep or shape[1], shape[1]))
        return tensor.ndim > 1 and len(tensor) == shape[0] and tensor.shape[1] in widths

    if has_slots(found, contents.shape) and has_slots(wanted, subset.slots.shape):
        missing, missing_in_subset = contents.shape[1] - found.shape[1], subset.slots.shape[1] - wanted.shape[1]
        slots, is_in_both = subset.slots[:, missing_in_subset:], subset.real[:, missing_in_subset:]
        rows, columns = np.divmod(slots, contents.shape[1])
        if missing or missing_in_subset:
            is_in_both = is_in_both & contents.follows[slots] & (columns >= missing)
        return Match((rows[is_in_both], columns[is_in_both] - missing), np.nonzero(is_in_both))
    if found.ndim and wanted.ndim and (len(found), len(wanted)) == (len(contents.segments), len(subset.examples)):
        return Match(subset.examples, slice(None))
    return None
