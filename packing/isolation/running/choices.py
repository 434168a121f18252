"""How far a call is packed: whether it loses its padding, runs in one pass, and shares prefixes."""

import numpy as np
import torch

from ...batch.contents import Contents
from ...models import sharding
from ...segments import Segments
from .call import Call
from .inputs import BodyInputs, Request
from .layers import adds_neftune_noise

_KNOWN_MARKS = ("token_type_ids", "visual_pos_masks")  # models use these for single tokens, or in the mask
_LEAST_SHARE = 0.03  # of the real tokens; below it, sharing costs more than it saves


def on_any_rank(call: Call, fact: bool) -> bool:
    """The ranks of a sharded model must all take the same way through its layers."""
    return bool(sharding.largest_on_any_rank(int(fact), call.isolation.model)) if call.scan.is_sharded else fact


def why_keep_padding(call: Call, request: Request, contents: Contents | None) -> str | None:
    if contents is None:
        return "the model builds its own attention mask for it"
    if call.inputs.get("start_positions") is not None:
        return "the loss of a span is taken over all slots of a row"
    if request.inputs.get("labels") is not None and "labels" in request.parameters:
        return "the model computes its loss inside its body"
    if request.inputs.get("output_attentions") or getattr(call.isolation.model.config, "output_attentions", False):
        return "attention weights were asked for"
    if len(contents.segments) < contents.shape[0]:
        return "a row holds only padding"
    if (~contents.follows[contents.slots]).sum() > len(contents.segments):
        return "a row has padding between its tokens"
    by_row = BodyInputs(request, contents.shape).by_row
    return f"it has {by_row[0]}, which belongs to whole rows" if by_row else None


def marks_in_use(call: Call, inputs: BodyInputs) -> list[str]:
    """The inputs such as `token_type_ids` that are not all zero."""
    return [name for name in inputs.token_marks if on_any_rank(call, bool(call.host[inputs.per_token[name]].any()))]


def why_per_example(call: Call, marks: list[str]) -> str | None:
    if call.policy.why_per_example:
        return call.policy.why_per_example
    mask = call.inputs.get("attention_mask")
    if torch.is_tensor(mask) and mask.ndim == 4 and on_any_rank(call, call.contents.own_masks is not None):
        return "it has a 4D attention_mask that is not plainly causal within each example"
    unknown = [name for name in marks if name not in _KNOWN_MARKS]
    return f"it has {unknown[0]}, whose effect on other tokens is unknown" if unknown else None


def shared_prefixes(
    call: Call, inputs: BodyInputs, marks: list[str], positions: torch.Tensor | None
) -> tuple[Segments, str | None]:
    """The segments with their shared prefixes, or without them and with the reason."""
    contents, given = call.contents, inputs.per_token
    unshared = contents.segments
    if not call.options.share_prefixes or len(unshared) == 1:
        return unshared, None
    if call.policy.why_no_sharing:
        return unshared, f"no prefix is shared, because {call.policy.why_no_sharing}"
    if adds_neftune_noise(call.isolation.model):
        return unshared, "NEFTune gives each example noise of its own, so nothing is shared"
    if marks or "input_ids" not in given or any(value.is_floating_point() for value in given.values()):
        return unshared, "prefixes are shared only where the token ids are all that the model is given"

    # Two tokens are the same if their ids are, and any positions that the caller chose.
    columns = [call.host[given["input_ids"]].ravel()]
    if contents.own_positions and positions is not None:
        each_slot = np.broadcast_to(call.host[positions], (*positions.shape[:-2], *contents.shape))
        columns += list(each_slot.reshape(-1, contents.size))
    tokens = np.stack(columns, 1)[contents.slots]
    shared = Segments.sharing([tokens[place] for place in unshared.slices])
    if shared.shares and shared.distinct > (1 - _LEAST_SHARE) * shared.total:
        return unshared, f"under {_LEAST_SHARE:.0%} of the tokens are in shared prefixes, too few to gain from"
    return shared, None
