"""Choosing, by experiment, the fastest way in which a model is exact on packed rows.

In order of preference: one pass in which cut modules use boundary kernels of their own, one pass with cuts, and the
whole body once per example. If none is exact, the model is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import PackingError, brief
from ..models.properties import input_device
from ..models.state import set_training, undisturbed
from . import sharding
from .context import switch
from .cutting import EACH_EXAMPLE, Cut
from .patches import set_cut
from .policy import Isolation, Policy, Wishes, bodies, cut_of
from .trials import Trials
from .verifying import CannotRun, OneOutputPerRow, Verifier, WrongDevice

POOLED = "pooler_output"  # the one output of a body that has an entry for each example


def decide(isolation: Isolation, entered: nn.Module, forward: Callable[..., Any]) -> None:
    """Set `isolation.policy` and each module's cut, or raise. `forward` calls `entered`: the model, or its body."""
    model = isolation.model
    sharding.refuse_zero_3(model)
    if any("ALora" in type(variant).__name__ for variant in _lora_variants(model)) and not isolation.wishes.unpads:
        raise PackingError(ADAPTS_BY_ROW)
    wants_sharing = isolation.wishes.shares

    def search_through(part: Callable[..., Any]) -> Policy:
        return _in_finest_precision(model, lambda: _PolicySearch(isolation, part, wants_sharing).policy())

    def search() -> Policy:
        body = bodies(model)[0]
        try:
            return search_through(forward)
        except (OneOutputPerRow, CannotRun, _NotExact) as problem:
            if entered is body or isinstance(problem, WrongDevice):
                raise
            # The body may still be exact. That is enough for `autopack`, which gives the rest a padded batch.
            reason = "its head does not take a plain batch of ids" if isinstance(problem, CannotRun) else str(problem)
            return replace(search_through(body), no_packed_rows=reason)

    with _trial_conditions(isolation):
        isolation.policy = None
        try:
            policy = search()
        except BaseException as error:
            isolation.policy = None
            if isinstance(error, _NotExact):
                raise PackingError(
                    f"{type(model).__name__} cannot be packed exactly, even with its layers run once per example: "
                    f"{error}. Train it on padded batches."
                ) from None
            raise
        isolation.policy = policy
    if policy.per_example:
        isolation.say_once(slow_but_exact(model, policy.per_example))


ADAPTS_BY_ROW = (
    "Activated LoRA and PEFT's adapter_names choose an adapter for each row of a batch, so they cannot tell the "
    "examples of a packed row apart. Use padded batches, or plain LoRA."
)


def slow_but_exact(model: Any, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot be made exact in one pass over a packed row, because {reason}. "
        "Its layers run once per example instead, which is exact but slower."
    )


def check_wrapper(isolation: Isolation, wrapper: nn.Module) -> None:
    """A wrapper's own layers are out of our reach, so they must keep the examples of a row apart by themselves."""
    try:
        with _trial_conditions(isolation), undisturbed(wrapper):
            set_training(wrapper, False)
            problem = _in_finest_precision(isolation.model, Verifier(isolation.model, wrapper).check_isolation)
    except OneOutputPerRow as error:
        problem = str(error)
    except CannotRun as error:
        problem = None
        isolation.say_once(
            f"{type(wrapper).__name__} could not be called with input_ids alone ({brief(error.__cause__ or error)}), "
            "so only the model inside it was checked. Make sure that its own layers do not mix tokens."
        )
    isolation.wrapper_problem = problem


def _lora_variants(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield from vars(module).get("lora_variant", {}).values()


@contextmanager
def _trial_conditions(isolation: Isolation) -> Iterator[None]:
    """Eval mode, no compiling, and per-segment SDPA, since a fused kernel may let NaN across a boundary."""
    with isolation.deciding, undisturbed(isolation.model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        wishes, last_call, frame = isolation.wishes, isolation.last_call, switch(None)
        isolation.wishes, isolation.in_trial = Wishes("sdpa"), True
        set_training(isolation.model, False)
        try:
            yield
        finally:
            isolation.wishes, isolation.last_call, isolation.in_trial = wishes, last_call, False
            switch(frame)
            torch.clear_autocast_cache()  # it may hold weights that were cast with no gradient


def _in_finest_precision(model: Any, experiment: Callable[[], Any]) -> Any:
    device = input_device(model).type
    try:
        with torch.autocast(device, enabled=False):
            return experiment()
    except CannotRun:  # flash attention over fp32 weights works only under autocast
        with torch.autocast(device):
            return experiment()


class _NotExact(Exception):
    """No way of running the model passed the verification."""


class _PolicySearch:
    def __init__(self, isolation: Isolation, forward: Callable[..., Any], wants_sharing: bool) -> None:
        self.isolation, self.model, self.wants_sharing = isolation, isolation.model, wants_sharing
        self._set_cuts({})
        self.verifier = Verifier(self.model, forward)

    def policy(self) -> Policy:
        verifier = self.verifier
        device = next(self.model.parameters()).device.type
        whole = Cut(output_axes={(POOLED,): EACH_EXAMPLE})
        has_types = any(name.endswith("token_type_ids") for name, _ in self.model.named_buffers())
        start = Policy(device, whole=whole, passes_positions=verifier.counts_from_zero(), passes_token_types=has_types)

        trials = Trials(verifier.segments, verifier.poisoned, verifier.experts)
        self.isolation.policy = start
        cuts = trials.find_cuts(bodies(self.model)[0], verifier.run_row)
        self.isolation.policy = replace(start, passes_boundaries=True)
        has_kernels = bool(cuts) and trials.find_boundary_kernels(verifier.run_row)
        rewinds = any(cut.rewind for cut in cuts.values())

        self._set_cuts(cuts)
        self.isolation.policy = replace(start, whole=replace(whole, rewind=rewinds))
        problem = verifier.check_isolation()
        if problem is None:
            return self._completed(self.isolation.policy, has_kernels, rewinds)

        self._set_cuts({})
        for stack in (True, False):
            how = replace(whole, stack=stack, rewind=rewinds or verifier.uses_longest)
            self.isolation.policy = replace(start, whole=how, per_example=problem)
            remaining = verifier.check_isolation()
            if remaining is None:
                return replace(self.isolation.policy, no_sharing=problem, too_noisy=verifier.too_noisy)
        raise _NotExact(remaining)

    def _completed(self, policy: Policy, has_kernels: bool, rewinds: bool) -> Policy:
        """A policy that is exact in one pass, with what else the model can do."""
        if has_kernels:
            self.isolation.policy = replace(policy, passes_boundaries=True)
            if self.verifier.check_rows() is None:
                policy = self.isolation.policy
            self.isolation.policy = policy
        no_sharing = "its outputs depend on an example's whole length" if rewinds else None
        if self.wants_sharing and not rewinds:
            with self._wishes(Wishes("sdpa", shares=True)):
                no_sharing = self.verifier.check_sharing()
            # Attention is known to be causal from its mask. Only the comparison shows that a cut module is.
            if self.verifier.too_noisy and any(map(cut_of, self.model.modules())):
                no_sharing = no_sharing or "its outputs are too noisy to show that sharing is exact"
        no_fused_kernel = None
        if policy.device == "cuda":  # all of the above ran on per-segment SDPA
            shares = self.wants_sharing and not no_sharing
            with self._wishes(Wishes("auto", shares=shares)):
                problem = self.verifier.check_sharing() if shares else self.verifier.check_row()
            no_fused_kernel = problem and f"with a fused kernel {problem}"
        return replace(
            policy, no_sharing=no_sharing, no_fused_kernel=no_fused_kernel, too_noisy=self.verifier.too_noisy
        )

    @contextmanager
    def _wishes(self, wishes: Wishes) -> Iterator[None]:
        before, self.isolation.wishes = self.isolation.wishes, wishes
        try:
            yield
        finally:
            self.isolation.wishes = before

    def _set_cuts(self, cuts: dict[nn.Module, Cut]) -> None:
        for module in self.model.modules():
            set_cut(module, cuts.get(module))
