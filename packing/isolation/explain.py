"""`explain`: how an isolated model runs, and what packing has saved."""

from dataclasses import dataclass, field, replace
from functools import reduce

from torch import nn

from ..core import display
from ..core.errors import PackingError, count
from ..models import sharding
from ..models.anatomy import bodies, language_models
from .probe import probe_model
from .state import Isolation, LastCall, Totals, cut_of, isolations_in


@dataclass(frozen=True)
class Explanation:
    """How an isolated model handles a packed row, and what its calls have cost. `str()` gives it in words."""

    one_pass: bool | None  # False if all the layers run once per example, and None until the model is probed
    kernels: dict[str, str]  # each attention kernel of the latest packed call, and why it was chosen
    per_segment: dict[str, str]  # each module that runs once per segment, and why
    shares_prefixes: bool = False
    # Of the last call that was packed, or that `autopack` looked at. All are 0 before the first.
    slots: int = 0  # real tokens and padding
    real_tokens: int = 0
    computed_tokens: int = 0
    notes: tuple[str, ...] = ()  # why it saves less than it could
    totals: Totals = field(default_factory=Totals)  # of all calls so far
    capacity: int | None = None  # of the latest whole step: the most distinct tokens in a pass
    capacity_reason: str = ""

    def __str__(self) -> str:
        passes = {True: ["One pass over the packed row."], False: ["One pass for each example."], None: []}
        lines = passes[self.one_pass]
        if self.shares_prefixes:
            lines.append("A prefix that examples share is computed once.")
        lines += [f"Attention kernel: {name} ({why})." for name, why in self.kernels.items()]
        groups: dict[str, list[str]] = {}
        for name, why in self.per_segment.items():
            groups.setdefault(why, []).append(name)
        for why, names in groups.items():
            more = f" and {count(len(names) - 1, 'other')}" if len(names) > 1 else ""
            lines.append(f"Once per segment: {names[0]}{more}, because {why}.")
        if self.slots:
            lines.append(
                f"Last call: {count(self.slots, 'slot')}, {count(self.real_tokens, 'real token')}, "
                f"{self.computed_tokens:,} computed."
            )
        if self.totals.calls:
            lines.append(str(self.totals))
        if self.capacity:
            lines.append(f"The capacity was {self.capacity:,} tokens, {self.capacity_reason}.")
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        totals = self.totals
        tokens = {"Slots": totals.slots, "Real tokens": totals.real_tokens, "Computed": totals.computed_tokens}
        most = max(*tokens.values(), 1)
        bars = ([name, display.bar([(size / most, display.colour(0))]), f"{size:,}"] for name, size in tokens.items())
        lines = display.element("ul", *(display.element("li", line) for line in str(self).splitlines()))
        return display.element("div", display.table(bars if totals.calls else []), lines)


def explain_model(model: nn.Module) -> Explanation:
    """`packing.explain` for a model, or for a wrapper around several."""
    isolations = isolations_in(model) if isinstance(model, nn.Module) else []
    if not isolations:
        language_models(model)  # which has a better message for what is no model at all
        raise PackingError("This model is not isolated. Call packing.isolate(model) first.")
    return reduce(_joined, [_explain_one(isolation, model) for isolation in isolations])


def _joined(first: Explanation, second: Explanation) -> Explanation:
    return Explanation(
        one_pass=first.one_pass and second.one_pass,
        kernels=first.kernels | second.kernels,
        per_segment=first.per_segment | second.per_segment,
        shares_prefixes=first.shares_prefixes or second.shares_prefixes,
        slots=first.slots + second.slots,
        real_tokens=first.real_tokens + second.real_tokens,
        computed_tokens=first.computed_tokens + second.computed_tokens,
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
        totals=first.totals + second.totals,
        capacity=first.capacity or second.capacity,
        capacity_reason=first.capacity_reason or second.capacity_reason,
    )


def _explain_one(isolation: Isolation, outermost: nn.Module) -> Explanation:
    inner, policy = isolation.model, isolation.policy
    if policy is None:
        if sharding.is_sharded(outermost.modules()) or any(parameter.is_meta for parameter in inner.parameters()):
            return Explanation(None, {}, {}, notes=("Not decided yet: that happens at the first packed call.",))
        policy = probe_model(isolation, inner, inner)
    last = isolation.last_call or LastCall(0, 0, 0)

    names = {module: name for name, module in outermost.named_modules()}
    per_segment = {}
    for module in inner.modules():
        cut = cut_of(module)
        if cut is not None and not (cut.takes_boundaries and policy.gives_boundaries):
            per_segment[names[module]] = cut.reason
    if policy.why_per_example:
        per_segment = {names[bodies(inner)[0]] or "the model": policy.why_per_example}

    notes = []
    if isolation.options.share_prefixes and policy.why_no_sharing:
        notes.append(f"No prefix is shared, because {policy.why_no_sharing}.")
    elif last.fallback_reason and last.fallback_reason != policy.why_per_example:
        notes.append(f"The last call saved less than it could: {last.fallback_reason}.")
    if policy.too_noisy:
        notes.append(
            "No path between examples was found, but rounding moves this model's outputs too far to confirm that "
            "they are those of the examples alone. A finer precision may confirm it."
        )
    shares = isolation.options.share_prefixes and not policy.why_no_sharing
    kernels = {} if policy.why_per_example else dict(last.kernels)
    tokens = (last.slots, last.real_tokens, last.computed_tokens)
    totals = isolation.totals + Totals()  # a copy
    how = Explanation(not policy.why_per_example, kernels, per_segment, shares, *tokens, tuple(notes), totals)
    capacity = isolation.step_capacity
    return replace(how, capacity=capacity.tokens, capacity_reason=capacity.reason) if capacity else how
