"""What the inputs alone say about a call: whether it can lose its padding, run in one pass, and share prefixes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...batch.contents import Contents
from ...models.state import has_dropout
from ...planning.steps import LEAST_SHARE
from ...segments import Segments
from ..policy import Isolation
from . import padding
from .call import Call, Way
from .inputs import BodyInputs, Request
from .layers import adds_neftune_noise
from .recording import NOTHING_TO_SAVE

_KNOWN_MARKS = ("token_type_ids", "visual_pos_masks")  # models use these for single tokens, or in the mask


def ways(call: Call) -> list[Way]:
    """The ways that are worth trying, the fastest first."""
    if call.policy.why_per_example:
        return [Way.PER_EXAMPLE]
    shares = call.on_any_rank(shared_prefixes(call, call.inputs)[0].shares)
    return [*[Way.SHARED] * shares, Way.ONE_PASS, *[Way.PER_EXAMPLE] * call.caller_packed]


def why_keep_padding(call: Call, request: Request) -> str | None:
    """For a padded batch, as the caller passed it."""
    if why := why_rows_are_no_examples(call.contents):
        return why
    if _asks_for(call, "output_attentions"):
        return "attention weights were asked for"
    if may_take_gradients_of_hidden_states(call):
        return "its hidden states or their gradients were asked for in training, and those belong to whole rows"
    return padding.why_labels_need_padding(call) or padding.why_masked_tokens_matter(call, request)


def why_rows_are_no_examples(contents: Contents) -> str | None:
    if len(contents.segments) < contents.shape[0]:
        return "a row holds only padding"
    if (~contents.follows[contents.slots]).sum() > len(contents.segments):
        return "a row has padding between its tokens"
    return None


def why_nothing_is_gained(call: Call) -> str | None:
    """For a padded batch that is as exact, and as fast, if it runs as it came."""
    contents, policy = call.contents, call.policy
    if call.in_lockstep:
        return None
    if policy.why_per_example:
        is_right_padded = contents.real[:, 0].all()
        return policy.why_per_example if is_right_padded and policy.body_cut.can_stack else None
    segments, why_unshared = shared_prefixes(call, call.inputs)
    return (why_unshared or NOTHING_TO_SAVE) if segments.distinct == contents.size else None


def _asks_for(call: Call, option: str) -> bool:
    given = call.inputs.get(option)
    return bool(getattr(call.isolation.model.config, option, False) if given is None else given)


def may_take_gradients_of_hidden_states(call: Call) -> bool:
    """Hidden states in the batch's shape are copies of the row's, so no gradient would pass through them."""
    return torch.is_grad_enabled() and (call.scan.has_backward_hook or _asks_for(call, "output_hidden_states"))


def marks_in_use(call: Call, inputs: BodyInputs) -> list[str]:
    """The inputs such as `token_type_ids` that are not all zero."""
    return [name for name in inputs.token_marks if call.on_any_rank(call.host[inputs.per_token[name]].any())]


def why_per_example(call: Call, marks: list[str]) -> str | None:
    if call.policy.why_per_example or call.way is Way.PER_EXAMPLE:
        return call.policy.why_per_example or call.why_no_faster
    if call.on_any_rank(call.contents.own_masks):
        return "it has a 4D attention_mask that is not plainly causal within each example"
    unknown = [name for name in marks if name not in _KNOWN_MARKS]
    return f"it has {unknown[0]}, whose effect on other tokens is unknown" if unknown else None


def why_no_sharing(call: Call) -> str | None:
    if call.policy.why_no_sharing:
        return f"no prefix is shared, because {call.policy.why_no_sharing}"
    if adds_neftune_noise(call.isolation.model):
        return "NEFTune gives each example noise of its own, so nothing is shared"
    if may_take_gradients_of_hidden_states(call):
        return "each example has its own gradients of the hidden states, so nothing is shared"
    return None


def shared_prefixes(call: Call, inputs: Mapping[str, Any], only_ids: bool = True) -> tuple[Segments, str | None]:
    """The segments with their shared prefixes, or without them and with the reason."""
    unshared, ids = call.contents.segments, inputs.get("input_ids")
    if not call.options.share_prefixes or len(unshared) == 1:
        return unshared, None
    if why := why_no_sharing(call):
        return unshared, why
    if ids is None or not only_ids:
        return unshared, "prefixes are shared only where the token ids are all that the model is given"

    key = (id(ids), id(call.contents), call.isolation.has_hidden_noise)
    if key not in call.trees:
        examples = _tokens_of_each_example(call, ids, inputs.get("position_ids", call.inputs.get("position_ids")))
        marked = marked_by_repeat(examples)
        is_noisy = marked is not examples and draws_noise(call.isolation)
        call.trees[key] = Segments.sharing(marked if is_noisy else examples)
    shared = call.trees[key]
    if shared.shares and shared.distinct > (1 - LEAST_SHARE) * shared.total:
        return unshared, f"under {LEAST_SHARE:.0%} of the tokens are in shared prefixes, too few to gain from"
    return shared, None


def _tokens_of_each_example(call: Call, ids: torch.Tensor, positions: torch.Tensor | None) -> list[NDArray]:
    """Two tokens are the same if their ids are, and any positions that the caller chose."""
    contents = call.contents
    columns = [call.host[ids].ravel()]
    if contents.own_positions:
        given = call.inputs["position_ids"] if positions is None else positions
        each_slot = np.broadcast_to(call.host[given], (*given.shape[:-2], *contents.shape))
        columns += list(each_slot.reshape(-1, contents.size))
    tokens = np.stack(columns, 1)[contents.slots]
    return [tokens[place] for place in contents.segments.slices]


def draws_noise(isolation: Isolation) -> bool:
    return has_dropout(isolation.model) or (isolation.has_hidden_noise and isolation.model.training)


def marked_by_repeat(examples: list[NDArray]) -> list[NDArray]:
    """Under dropout, a repeat of a whole example is there to get another draw, as in R-Drop and SimCSE.

    So each token is marked with how often its example has come before, and shares only with tokens of the same mark.
    If nothing repeats, the result is `examples` itself.
    """
    seen: Counter[bytes] = Counter()
    repeats = []
    for example in examples:
        repeats.append(seen[key := example.tobytes()])
        seen[key] += 1
    if not any(repeats):
        return examples
    return [np.column_stack([own, np.full(len(own), mark)]) for own, mark in zip(examples, repeats, strict=True)]
