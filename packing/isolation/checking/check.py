"""Checking one way of packing on one real call, before the call itself runs.

The whole batch runs packed, without gradients or dropout. The untouched model then gets a few of its examples at a
time, and every tensor that it returns must agree within the noise of rounding. Where padding itself changes the
untouched model's result, as on the left of learned positions, the examples alone decide.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ...batch.contents import HostCopies, require_contents
from ...batch.features import is_media
from ...devices import RandomState, accelerators_of, raise_if_out_of_memory
from ...models import hooks
from ...models.state import preserved, set_training, undisturbed, without_dropout
from ...models.trees import map_leaves
from ...reference import OtherRounding
from ..running.call import Call, UnsupportedOnAllRanks
from ..running.inputs import Request
from ..running.mixing import MixWatch
from ..running.watching import HookWatch, NoCollectives, TalksToOtherRanks
from ..running.whole import run_packed, run_untouched
from . import outputs, subsets
from .kinds import Standing
from .outputs import EVERYTHING, Output
from .subsets import Subset

_MOST_SUBSETS = 4  # in the first check of a kind; each later check takes one
_MOST_NOISE_RUNS = 8  # they are made only while a result stands out


class Differs(UnsupportedOnAllRanks):
    """The packed result is not that of the untouched model."""


class Doubt(Differs):
    """Nothing was found wrong with any example's own outputs, but the call as a whole could not be confirmed."""


def check(call: Call, request: Request, standing: Standing) -> None:
    """Raises `Differs`, or whatever the model raises. The model, its hooks and the random state are left as found."""
    model = call.isolation.model
    with call.isolation.lock, undisturbed(model), without_dropout(model), hooks.forgetting(call.scan.hooks):
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                _Check(call, request, standing).run()
        except TalksToOtherRanks:
            raise Doubt("it talks to other ranks, so one rank cannot check it; set check=False to trust it") from None
        finally:
            torch.clear_autocast_cache()  # it may hold weights that were cast with no gradient


class _Check:
    def __init__(self, call: Call, request: Request, standing: Standing) -> None:
        inputs = {name: value for name, value in call.inputs.items() if name != "output_attentions"}
        if torch.is_tensor(inputs.get("logits_to_keep")):  # it names slots of the whole batch
            del inputs["logits_to_keep"]
        self.call = replace(call, inputs=inputs, is_check=True)
        self.request, self.standing = replace(request, compiler=None), standing
        self.model = call.isolation.model
        self.noise: dict[int, list[np.ndarray]] = {}  # for each output, the errors of runs that are known to be right
        self.found: list[Output] = []

    def run(self) -> None:
        call = self.call
        room = self._run_whole_batch()
        has_media = any(is_media(name, value) for name, value in call.inputs.items())
        if not call.caller_packed and call.on_any_rank(has_media or self.standing.has_active_hooks):
            self._compare(subsets.whole(call))  # images cannot be divided, and a hook may treat each row differently
            return
        try:
            room = 0 if call.contents.own_masks else room
            for examples in self._chosen(subsets.groups_that_fit(call.contents, room)):
                self._compare(subsets.some(call, examples))
        except Doubt:
            raise
        except Differs:
            for examples in self._chosen(subsets.groups_that_fit(call.contents, 0)):
                self._compare(subsets.some(call, examples, keeps_padding=False))

    def _run_whole_batch(self) -> int:
        """Packed, and watched. Returns the number of tokens that it computed."""
        call, mixing, hook_watch = self.call, MixWatch(), HookWatch()
        accelerators = accelerators_of(self.model)
        state = RandomState(accelerators)
        with hooks.replaced(call.scan.hooks, hook_watch.call), mixing:
            self.found, tokens = self._packed(dict(call.inputs))
        self.standing.has_active_hooks = hook_watch.is_active
        kept = "a hook keeps values from the layers, and would get them without the batch's shape"
        why = mixing.reason or (kept if hook_watch.keeps_values and not call.caller_packed else None)
        if call.way.is_served and hook_watch.is_active:
            why = why or "a hook computes in the layers, and may do so in another way for each micro-batch"
        if why := call.agreed(why):
            raise Differs(why)
        if call.on_any_rank(RandomState(accelerators) != state):  # dropout with a rate that we could not find
            call.isolation.has_hidden_noise = True
            set_training(self.model, False)
            self.found, tokens = self._packed(dict(call.inputs))
        return tokens if call.step is None else min(call.contents.segments.total, tokens, call.step.capacity)

    def _chosen(self, groups: list[np.ndarray]) -> list[np.ndarray]:
        if self.standing.checks or self.call.in_lockstep:  # every rank must make the same number of passes
            return [groups[(len(groups) // 2 + self.standing.checks) % len(groups)]]
        return [groups[index] for index in np.unique(np.linspace(0, len(groups) - 1, _MOST_SUBSETS).astype(int))]

    def _compare(self, subset: Subset) -> None:
        call, wanted = self.call, self._untouched(subset)
        if call.on_any_rank(len(wanted) != len(self.found)):
            raise Differs("it returns other outputs than the untouched model does")
        pairs = zip(self.found, wanted, strict=True)
        keep = call.inputs.get("logits_to_keep")
        matches = [outputs.match(found.values, own.values, call.contents, subset, keep) for found, own in pairs]

        # A loss belongs to all the examples of a call, so it needs a packed run of just these.
        of_subset = self.found
        if call.on_any_rank(subset.packed_inputs is not None and EVERYTHING in matches):
            of_subset, _ = self._packed(subset.packed_inputs or dict(call.inputs), is_subset=True)

        def parts(results: list[Output]) -> list[Tensor]:
            return [own.values[match.in_subset] for own, match in zip(results, matches, strict=True)]

        found = [
            (of_subset if match is EVERYTHING else self.found)[index].values[match.in_call]
            for index, match in enumerate(matches)
        ]
        errors = list(map(outputs.errors, found, parts(wanted)))
        for seed in range(_MOST_NOISE_RUNS + 1):
            odd = [index for index, own in enumerate(wanted) if self._stands_out(index, errors[index], own)]
            if not call.on_any_rank(odd):
                return
            if seed < _MOST_NOISE_RUNS:
                with OtherRounding(seed):
                    rerun = self._untouched(subset)
                for index, noise in enumerate(map(outputs.errors, parts(rerun), parts(wanted))):
                    self.noise.setdefault(index, []).append(noise)

        of_examples = [index for index in odd if matches[index] is not EVERYTHING]
        name = next((wanted[index].name for index in [*of_examples, *odd]), "result on another rank")
        why = f"packing changes its {name}"
        raise Differs(why) if call.on_any_rank(of_examples) else Doubt(why)

    def _stands_out(self, index: int, errors: np.ndarray, wanted: Output) -> bool:
        return outputs.stand_out(errors, self.noise.get(index, []), wanted.values.dtype)

    def _packed(self, inputs: dict[str, Any], is_subset: bool = False) -> tuple[list[Output], int]:
        call = replace(self.call, inputs=_copy(inputs), trees={})
        if is_subset:
            call.host, call.contents = HostCopies(), require_contents(inputs)
        with self._one_run():
            output = run_packed(call, self.request)
        assert call.outcome is not None
        return outputs.summary(output, call.contents.shape), call.outcome.computed_tokens

    def _untouched(self, subset: Subset) -> list[Output]:
        request, inputs = self.request, _copy(subset.inputs)
        if "use_cache" in request.parameters or request.is_stock:
            inputs["use_cache"] = False
        try:
            with self._one_run():
                output = run_untouched(self.call, request.with_inputs(request.accepted(inputs)))
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            if not (self.call.caller_packed and self.call.scan.hooks) or self.call.in_lockstep:
                raise
            raise Doubt("a hook is written for the packed row, and fails on its examples") from error
        return outputs.summary(output, (len(subset.slots), subset.slots.shape[1]))

    @contextmanager
    def _one_run(self) -> Iterator[None]:
        is_alone = distributed.is_available() and distributed.is_initialized() and not self.call.in_lockstep
        with ExitStack() as stack:
            stack.enter_context(preserved(self.model))
            stack.enter_context(NoCollectives() if is_alone else nullcontext())
            yield


def _copy(inputs: dict[str, Any]) -> dict[str, Any]:
    """A model may write to its inputs."""
    return map_leaves(lambda _, leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, inputs)
