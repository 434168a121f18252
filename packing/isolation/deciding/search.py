"""Choosing, by experiment, the fastest policy under which a model is exact on packed rows.

In order of preference: one pass in which cut modules use boundary kernels of their own, one pass with cuts, and the
whole body once per example. If none is exact, the model is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...errors import PackingError, brief
from ...models import hooks
from ...models.parts import bodies
from ...models.properties import input_device
from ...models.state import set_training, undisturbed
from ..policy import EACH_EXAMPLE, Cut, Isolation, Options, Policy, Trial
from ..running.body import POOLED
from ..running.layers import set_cuts
from ..running.refusals import ADAPTER_BY_ROW
from ..running.scan import Scan
from ..running.scopes import entered
from .comparing import CannotRun, OneOutputPerRow, Verifier, WrongDevice
from .modules import ModuleTrials

_ON_SDPA = Options("sdpa")  # the trials use NaN, which a fused kernel may let across a boundary


class _NotExact(Exception):
    """No policy gave the examples what they get alone."""


def decide(isolation: Isolation, start: nn.Module, forward: Callable[..., Any]) -> Policy:
    """`forward` calls `start`, which is the model or its body. Raises if no policy is exact."""
    model = isolation.model
    if _has_activated_lora(model) and not isolation.options.remove_padding:
        raise PackingError(ADAPTER_BY_ROW)
    try:
        with _trial_conditions(isolation):
            # The user's hooks come and go, so they are left to the self-check, unless the model needs them to run.
            with suppress(CannotRun), hooks.muted(Scan(model).hooks):
                return _search(isolation, start, forward)
            return _search(isolation, start, forward)
    except _NotExact as problem:
        raise PackingError(
            f"{type(model).__name__} cannot be packed exactly, even with its layers run once per example: "
            f"{problem}. Train it on padded batches."
        ) from None


def _search(isolation: Isolation, start: nn.Module, forward: Callable[..., Any]) -> Policy:
    model = isolation.model
    body = bodies(model)[0]
    try:
        return _in_finest_precision(model, lambda: _Search(isolation, forward).best_policy())
    except (OneOutputPerRow, CannotRun, _NotExact) as problem:
        if start is body or isinstance(problem, WrongDevice):
            raise
        why = "its head does not take a plain batch of ids" if isinstance(problem, CannotRun) else str(problem)
    # The body may still be exact. That is enough for `autopack`, which gives the head a padded batch.
    policy = _in_finest_precision(model, lambda: _Search(isolation, body).best_policy())
    return replace(policy, why_needs_padded_batch=why)


def wrapper_problem(isolation: Isolation, policy: Policy, wrapper: nn.Module) -> str | None:
    """Why the wrapper cannot take a packed row. Its own layers are never cut, so they must keep examples apart."""
    try:
        with _trial_conditions(isolation), undisturbed(wrapper), hooks.muted(Scan(wrapper).hooks):
            isolation.trial = Trial(policy, _ON_SDPA, {})
            set_training(wrapper, False)
            return _in_finest_precision(isolation.model, Verifier(isolation.model, wrapper).find_any_problem)
    except OneOutputPerRow as error:
        return str(error)
    except CannotRun as error:
        if not isolation.options.remove_padding:  # in a padded batch its layers see the batch as it came
            isolation.warn_once(
                f"{type(wrapper).__name__} could not be called with input_ids alone "
                f"({brief(error.__cause__ or error)}), so only the model inside it was checked. Make sure that its "
                "own layers do not mix tokens."
            )
        return None


def _has_activated_lora(model: nn.Module) -> bool:
    variants = (variant for module in model.modules() for variant in vars(module).get("lora_variant", {}).values())
    return any("ALora" in type(variant).__name__ for variant in variants)


@contextmanager
def _trial_conditions(isolation: Isolation) -> Iterator[None]:
    """Eval mode, no gradients and no compiling. Afterwards the model and the random state are as they were."""
    model = isolation.model
    with isolation.lock, undisturbed(model), torch.no_grad(), torch.compiler.set_stance("force_eager"), entered(None):
        set_training(model, False)
        try:
            yield
        finally:
            isolation.trial = None
            torch.clear_autocast_cache()  # it may hold weights that were cast with no gradient


def _in_finest_precision(model: Any, experiment: Callable[[], Any]) -> Any:
    device = input_device(model).type
    try:
        with torch.autocast(device, enabled=False):
            return experiment()
    except CannotRun:  # flash attention over fp32 weights works only under autocast
        with torch.autocast(device):
            return experiment()


class _Search:
    def __init__(self, isolation: Isolation, forward: Callable[..., Any]) -> None:
        self.isolation, self.model = isolation, isolation.model
        self.patterns: dict[Any, Any] = {}
        self.plain = Policy(
            device=next(self.model.parameters()).device.type,
            body_cut=Cut(output_axes={(POOLED,): EACH_EXAMPLE}),
            passes_token_types=any(name.endswith("token_type_ids") for name, _ in self.model.named_buffers()),
        )
        self._try(self.plain)
        self.verifier = Verifier(self.model, forward)

    def best_policy(self) -> Policy:
        return replace(self._exact_policy(), patterns=self.patterns, too_noisy=self.verifier.too_noisy)

    def _try(self, policy: Policy, options: Options = _ON_SDPA) -> Policy:
        """Have the model's calls run under this policy from now on."""
        self.isolation.trial = Trial(policy, options, self.patterns)
        set_cuts(self.model, policy.cuts)
        return policy

    def _exact_policy(self) -> Policy:
        verifier = self.verifier
        plain = self._try(replace(self.plain, passes_positions=verifier.counts_from_zero()))

        trials = ModuleTrials(verifier.segments, verifier.poisoned, verifier.experts)
        trials.find_cuts(bodies(self.model)[0], verifier.run_row)
        if trials.cuts:
            self._try(replace(plain, passes_boundaries=True))
            trials.find_boundary_kernels(verifier.run_row)
        cuts = {name: trials.cuts[module] for name, module in self.model.named_modules() if module in trials.cuts}
        remembers_length = any(cut.remembers_length for cut in cuts.values())

        body_cut = replace(plain.body_cut, remembers_length=remembers_length)
        one_pass = self._try(replace(plain, cuts=cuts, body_cut=body_cut))
        problem = verifier.find_any_problem()
        if problem is None:
            return self._with_sharing(self._with_boundaries(one_pass))

        remembers_length |= verifier.uses_longest
        for can_stack in (True, False):
            body_cut = replace(body_cut, can_stack=can_stack, remembers_length=remembers_length)
            per_example = self._try(replace(plain, body_cut=body_cut, why_per_example=problem, why_no_sharing=problem))
            remaining = verifier.find_any_problem()
            if remaining is None:
                return per_example
        raise _NotExact(remaining)

    # Each of these takes a policy that is exact in one pass, and finds out whether the model can do one thing more.

    def _with_boundaries(self, policy: Policy) -> Policy:
        if not any(cut.takes_boundaries for cut in policy.cuts.values()):
            return policy
        with_boundaries = self._try(replace(policy, passes_boundaries=True))
        return policy if self.verifier.find_problem_in_rows() else with_boundaries

    def _with_sharing(self, policy: Policy) -> Policy:
        if policy.body_cut.remembers_length:
            return replace(policy, why_no_sharing="its outputs depend on an example's whole length")
        if not self.isolation.options.share_prefixes:
            return policy
        self._try(policy, replace(_ON_SDPA, share_prefixes=True))
        problem = self.verifier.find_problem_in_sharing()
        # Attention is known to be causal from its mask. Only the comparison shows that a cut module is.
        if problem is None and policy.cuts and self.verifier.too_noisy:
            problem = "its outputs are too noisy to show that sharing is exact"
        return replace(policy, why_no_sharing=problem)
