"""The model's body: from the batch's shape to one row, through the layers, and back.

The best way is one pass over the row of distinct tokens. Where `choices` rules that out, the body runs once per
example, or a padded batch runs as it came.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...batch import boundary_inputs
from ...batch.contents import read_contents, tokens_of
from ...batch.features import is_media
from ...errors import PackingError
from ...models import internals, sharding
from ...models.parts import bodies
from ...models.trees import Path, map_leaves, tensors
from ...segments import Segments
from ..attention.operator import encode
from ..indexing import send
from ..policy import slow_but_exact
from . import choices, guard
from .call import Call, Passthrough, Row, UnsupportedOnPackedRow, entered
from .checkpointing import watch_backward
from .head import NoCache, hand_to_head
from .inputs import BodyInputs, Request
from .layout import Layout
from .per_segment import EachSegment, run_per_segment
from .recording import record_as_it_came, record_packed

POOLED = "pooler_output"  # the one output of a body that has an entry for each example


def run_body(call: Call, request: Request) -> Any:
    call.body_ran = True
    if call.caller_packed:
        tokens = tokens_of(request.inputs)
        if tokens is None or tokens.shape[:2] != call.contents.shape:
            raise PackingError("The model changes the number of tokens before its layers, so it cannot be packed.")
    elif _merges_images_first(call, request):
        with entered(call):  # its text decoder is a body too, and comes back here
            return request.run_as_it_came()
    elif why := _read_padded_batch(call, request):
        return _as_it_came(call, request, why)

    inputs = BodyInputs(request, call.contents.shape)
    marks = choices.marks_in_use(call, inputs)
    if why := choices.why_per_example(call, marks):
        return _per_example(call, request, inputs, why)

    segments, why_unshared = choices.shared_prefixes(call, inputs, marks, _positions(call, request))
    saves_nothing = segments.distinct == call.contents.size
    if saves_nothing and not call.caller_packed and not call.scan.is_sharded:
        return _as_it_came(call, request, why_unshared, warns=False)

    try:  # the usual way
        return _one_pass(call, request, inputs, segments, bool(marks), why_unshared)
    except UnsupportedOnPackedRow as need:  # a layer took a branch that the trial rows did not reach
        if call.isolation.trial:
            raise
        why = str(need)
    if marks:
        return _per_example(call, request, inputs, why)
    _fall_back(call, why, segments.shares)
    return run_body(call, request)  # at most twice: without sharing, and then once per example


def _merges_images_first(call: Call, request: Request) -> bool:
    has_media = any(is_media(name, value) for name, value in request.inputs.items())
    return has_media and request.module is not bodies(call.isolation.model)[-1]


def _read_padded_batch(call: Call, request: Request) -> str | None:
    """Read it again, as the model's outer part may have added tokens or positions. Returns why to keep its padding."""
    mask = request.inputs.get("attention_mask")
    if mask is None:  # RWKV does not hand it to its body
        mask = call.inputs.get("attention_mask")
    contents = read_contents({**request.inputs, "attention_mask": mask}, call.host)
    call.contents = contents or call.contents
    why = choices.why_keep_padding(call, request, contents)
    return (why or "another rank's batch had to") if choices.on_any_rank(call, why is not None) else None


def _fall_back(call: Call, why: str, was_sharing: bool) -> None:
    """Stop sharing for this call. If nothing was shared, run once per example from now on."""
    isolation = call.isolation
    if call.scan.is_sharded:
        raise PackingError(
            f"This row cannot run in one pass, because {why}, and one rank of a sharded model cannot change its "
            "way alone. Train this model with DDP, or on padded batches."
        )
    call.policy = replace(call.policy, why_no_sharing=why)
    if was_sharing:
        isolation.warn_once(f"A batch shared no prefixes, because {why}.")
    else:
        isolation.policy = call.policy = replace(call.policy, why_per_example=why)
        isolation.warn_once(slow_but_exact(isolation.model, why))


# The three ways to run.


def _one_pass(
    call: Call, request: Request, inputs: BodyInputs, segments: Segments, has_marks: bool, why_unshared: str | None
) -> Any:
    policy, layout = call.policy, Layout(call.contents, segments)
    row_inputs = _to_row(call, request, inputs, layout)
    row = _describe_row(call, request, row_inputs, segments, call.scan.cut_modules, has_marks)

    added = boundary_inputs(segments) if row.passes_boundaries else {}
    if "position_ids" not in row_inputs and policy.passes_positions:
        added["position_ids"] = torch.from_numpy(segments.position_ids[segments.distinct_tokens])[None]
    if row_inputs.get("token_type_ids") is None and policy.passes_token_types:
        added["token_type_ids"] = torch.zeros(1, segments.distinct, dtype=torch.long)
    device = row.offsets.device
    for name, value in added.items():
        row_inputs[name] = send(value, device) if torch.is_tensor(value) else value
    # A mask of all ones stops transformers from inferring boundaries from the positions. Our kernel enforces them.
    row_inputs["attention_mask"] = torch.ones(1, segments.distinct, dtype=torch.long, device=device)

    with entered(row):
        output = request.run_with(request.accepted(row_inputs))
    return _to_batch(call, row, layout, output, why_unshared)


def _per_example(call: Call, request: Request, inputs: BodyInputs, why: str) -> Any:
    policy, contents = call.policy, call.contents
    first_slots = contents.slots[contents.segments.offsets[:-1]]
    is_right_padded = not call.caller_packed and (first_slots % contents.shape[1] == 0).all()
    rows_are_independent = policy.body_cut.can_stack or not policy.why_per_example  # not for experts with a capacity
    if is_right_padded and rows_are_independent and not call.scan.is_sharded:  # that is exact too, and faster
        return _as_it_came(call, request, why, warns=not policy.why_per_example)
    if not policy.why_per_example:
        call.isolation.warn_once(f"A batch ran once per example, which is exact but slower, because {why}.")

    layout = Layout(contents, contents.segments)
    row_inputs = _to_row(call, request, inputs, layout)
    if contents.own_masks is not None:
        row_inputs["attention_mask"] = EachSegment(contents.own_masks)
    row = _describe_row(call, request, row_inputs, contents.segments, [request.module], has_marks=False)
    rounds = row.lockstep.get(request.module)
    output = run_per_segment(policy.body_cut, request.forward, (), request.accepted(row_inputs), row, rounds)
    return _to_batch(call, row, layout, output, why)


def _as_it_came(call: Call, request: Request, why: str | None, warns: bool = True) -> Any:
    record_as_it_came(call.isolation, call.contents, why, warns)
    with entered(Passthrough(call.isolation)):
        return request.run_as_it_came()


# To the row, and back.


def _positions(call: Call, request: Request) -> Tensor | None:
    """A model's outer part may drop a packed row's positions, or work out those of a padded batch."""
    return (call.inputs if call.caller_packed else request.inputs).get("position_ids")


def _to_row(call: Call, request: Request, inputs: BodyInputs, layout: Layout) -> dict[str, Any]:
    row_inputs = inputs.constant | {name: layout.to_row(value) for name, value in inputs.per_token.items()}
    # The caller's positions are needed if they are not 0, 1, 2, ..., or if the model would count otherwise, as RoBERTa
    # does. In a row that the caller packed, 0, 1, 2, ... only mark the boundaries, and such a model uses its own.
    positions = _positions(call, request)
    overrides_the_models = not call.caller_packed and not call.policy.passes_positions
    if positions is not None and (call.contents.own_positions or overrides_the_models):
        each_slot = positions.expand(*positions.shape[:-2], *layout.shape)
        row_inputs["position_ids"] = layout.to_row(each_slot, each_slot.ndim - 2)
    return row_inputs | {"use_cache": False}


def _describe_row(
    call: Call, request: Request, row_inputs: dict[str, Any], segments: Segments, cut: list[Any], has_marks: bool
) -> Row:
    isolation, policy, kernel = call.isolation, call.policy, call.options.kernel
    tokens = tokens_of(row_inputs)
    assert tokens is not None
    in_lockstep = [module for module in cut if call.scan.is_sharded and sharding.holds_shards(module)]
    most_examples = sharding.largest_on_any_rank(len(segments), request.module) if in_lockstep else 0
    return Row(
        isolation=isolation,
        segments=segments,
        shares=segments.shares,
        configs=call.scan.configs,
        kernel="sdpa" if kernel == "auto" and policy.why_no_fused_kernel else kernel,
        loaded_with=internals.own_attention_implementation(isolation.model.config),
        patterns=policy.patterns,
        input_names=tuple(name for name in row_inputs if name not in request.parameters),
        has_marked_tokens=has_marks,
        passes_boundaries=policy.passes_boundaries and not segments.shares,
        lockstep=dict.fromkeys(in_lockstep, most_examples),
        encoded=encode(segments),
        offsets=send(torch.from_numpy(segments.offsets), tokens.device),
        sizes=(internals.varying_size(segments.distinct), internals.varying_size(segments.longest)),
    )


def _to_batch(call: Call, row: Row, layout: Layout, output: Any, fallback_reason: str | None) -> Any:
    def in_batch_shape(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or path[:1] == (POOLED,):
            return leaf
        for axis in (0, 1):  # Gemma 3n stacks several hidden states in front
            if leaf.shape[axis : axis + 2] == (1, row.tokens):
                return layout.to_batch(leaf, axis)
        if leaf.ndim == 2 and len(leaf) == row.tokens:  # router logits
            return layout.to_slots(leaf)
        if row.shares and leaf.is_floating_point() and leaf.ndim == 0:
            raise UnsupportedOnPackedRow("its body sums over tokens, which would count a shared one only once")
        return leaf

    for tensor in tensors(output).values():
        if tensor.requires_grad:
            watch_backward(tensor, row)
    if not (layout.computes_every_slot and layout.shape[0] == 1):
        output = map_leaves(in_batch_shape, output)
    hand_to_head(call, layout, next(iter(tensors(output).values()), None))
    if _caller_may_expect_a_cache(call) and hasattr(output, "past_key_values"):
        output.past_key_values = NoCache()
    record_packed(call, row, fallback_reason)
    guard.note_packed_pass()
    return output


def _caller_may_expect_a_cache(call: Call) -> bool:
    is_left_open = not call.caller_packed and call.inputs.get("use_cache") is None
    return is_left_open and getattr(call.isolation.model.config.get_text_config(), "use_cache", False)
