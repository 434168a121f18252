"""The model's body: from the batch's shape to one row, through the layers, and back."""

from typing import Any

import torch
from torch import Tensor

from ...batch import boundary_inputs
from ...batch.contents import read_contents, tokens_of
from ...batch.features import is_media
from ...devices import send
from ...errors import PackingError
from ...models import internals, sharding
from ...models.parts import bodies
from ...models.trees import Path, map_leaves, tensors
from ...segments import Segments
from ..attention.operator import encode
from . import choices, guard
from .call import Call, Row, UnsupportedOnAllRanks, UnsupportedOnPackedRow, Way
from .head import NoCache, hand_to_head
from .inputs import BodyInputs, Request
from .kept import Exchange
from .layout import Layout
from .per_segment import EachSegment, run_per_segment
from .recording import outcome_of
from .scopes import entered, follow_into_backward

POOLED = "pooler_output"  # the one output of a body that has an entry for each example
_SHOW_THE_EXAMPLES = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


def run_body(call: Call, request: Request) -> Any:
    if _merges_images_first(call, request):
        with entered(call):  # its text decoder is a body too, and comes back here
            return request.run_as_it_came()
    inputs = _read_inputs(call, request)
    marks = choices.marks_in_use(call, inputs)
    if why := choices.why_per_example(call, marks):
        return _per_example(call, request, inputs, why)

    segments, why_unshared = call.contents.segments, call.why_no_faster
    if call.way.shares or not why_unshared:
        only_ids = not marks and not any(value.is_floating_point() for value in inputs.per_token.values())
        shared, why_unshared = choices.shared_prefixes(call, request.inputs, only_ids)
        segments = shared if call.way.shares else segments
    if call.way.is_served and call.step is not None and not marks:
        output = call.step.serve(call, request, inputs, segments)
        if output is not None:
            return _to_batch(call, Layout(call.contents, segments), segments, output)
    return _one_pass(call, request, inputs, segments, bool(marks), why_unshared)


def _merges_images_first(call: Call, request: Request) -> bool:
    has_media = any(is_media(name, value) for name, value in request.inputs.items())
    return has_media and request.module is not bodies(call.isolation.model)[-1]


def _read_inputs(call: Call, request: Request) -> BodyInputs:
    """The model's outer part may have changed the batch since the entry read it."""
    if call.caller_packed:
        tokens = tokens_of(request.inputs)
        if tokens is None or tuple(tokens.shape[:2]) != call.contents.shape:
            raise PackingError("The model changes the number of tokens before its layers, so it cannot be packed.")
        return BodyInputs(request, call.contents.shape)

    mask = request.inputs.get("attention_mask")
    given = {**request.inputs, "attention_mask": call.inputs.get("attention_mask") if mask is None else mask}  # RWKV
    is_unchanged = all(given.get(name) is call.inputs.get(name) for name in _SHOW_THE_EXAMPLES)
    contents = call.contents if is_unchanged else read_contents(given, call.host)
    call.contents = contents or call.contents
    inputs = BodyInputs(request, call.contents.shape)

    why: str | None
    if call.outcome is not None:
        why = "its forward calls the model's body twice"
    elif contents is None:
        why = "the model builds its own attention mask for it"
    elif request.inputs.get("labels") is not None and "labels" in request.parameters:
        why = "the model computes its loss inside its body"
    elif inputs.by_row:
        why = f"it has {inputs.by_row[0]}, which belongs to whole rows"
    else:
        why = choices.why_rows_are_no_examples(contents)
    if why := call.agreed(why):
        raise UnsupportedOnAllRanks(why)
    return inputs


# The two ways to run.


def _one_pass(
    call: Call, request: Request, inputs: BodyInputs, segments: Segments, has_marks: bool, why_unshared: str | None
) -> Any:
    layout = Layout(call.contents, segments)
    row, output = run_row(call, request, _to_row(call, request, inputs, layout), segments, has_marks)
    output = _to_batch(call, layout, segments, output)
    call.outcome = outcome_of(call, row, why_unshared)
    return output


def run_row(
    call: Call,
    request: Request,
    row_inputs: dict[str, Any],
    segments: Segments,
    has_marks: bool = False,
    exchange: Exchange | None = None,
) -> tuple[Row, Any]:
    """One pass of the body. `row_inputs` hold the distinct tokens of `segments`, without any that `exchange` reads."""
    policy = call.policy
    row = _describe_row(call, request, row_inputs, segments, call.scan.cut_modules, has_marks, exchange)

    added = boundary_inputs(segments) if row.passes_boundaries else {}
    if "position_ids" not in row_inputs and policy.passes_positions:
        added["position_ids"] = torch.from_numpy(segments.position_ids[segments.distinct_tokens[-row.tokens :]])[None]
    if row_inputs.get("token_type_ids") is None and policy.passes_token_types:
        added["token_type_ids"] = torch.zeros(1, row.tokens, dtype=torch.long)
    device = row.offsets.device
    for name, value in added.items():
        row_inputs[name] = send(value, device) if torch.is_tensor(value) else value
    # A mask of all ones stops transformers from inferring boundaries from the positions. Our kernel enforces them.
    row_inputs["attention_mask"] = torch.ones(1, row.tokens, dtype=torch.long, device=device)

    first_node = internals.next_node_number()
    with entered(row):
        output = request.run_with(request.accepted(row_inputs))
    follow_into_backward(tensors(output).values(), row, range(first_node, internals.next_node_number()))
    return row, output


def _per_example(call: Call, request: Request, inputs: BodyInputs, why: str) -> Any:
    policy, contents = call.policy, call.contents
    if call.way is not Way.PER_EXAMPLE and not call.isolation.trial:
        raise UnsupportedOnAllRanks(why)

    layout = Layout(contents, contents.segments)
    row_inputs = _to_row(call, request, inputs, layout)
    if contents.own_masks is not None:
        row_inputs["attention_mask"] = EachSegment(contents.own_masks)
    row = _describe_row(call, request, row_inputs, contents.segments, [request.module], has_marks=False)
    rounds = row.lockstep.get(request.module)
    output = run_per_segment(policy.body_cut, request.forward, (), request.accepted(row_inputs), row, rounds)
    follow_into_backward(tensors(output).values(), row, range(0))
    output = _to_batch(call, layout, contents.segments, output)
    call.outcome = outcome_of(call, row, why)
    return output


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
    call: Call,
    request: Request,
    row_inputs: dict[str, Any],
    segments: Segments,
    cut: list[Any],
    has_marks: bool,
    exchange: Exchange | None = None,
) -> Row:
    isolation, policy = call.isolation, call.policy
    tokens = tokens_of(row_inputs)
    assert tokens is not None
    in_lockstep = [module for module in cut if call.scan.is_sharded and sharding.holds_shards(module)]
    most_examples = sharding.largest_on_any_rank(len(segments), request.module) if in_lockstep else 0
    return Row(
        isolation=isolation,
        segments=segments,
        input_ids=row_inputs.get("input_ids"),
        exchange=exchange,
        shares=segments.shares,
        configs=call.scan.configs,
        kernel=call.options.kernel,
        loaded_with=internals.own_attention_implementation(isolation.model.config),
        patterns=policy.patterns,
        input_names=tuple(name for name in row_inputs if name not in request.parameters),
        has_marked_tokens=has_marks,
        passes_boundaries=policy.passes_boundaries and not segments.shares,
        lockstep=dict.fromkeys(in_lockstep, most_examples),
        encoded=encode(segments),
        offsets=send(torch.from_numpy(segments.offsets), tokens.device),
        sizes=(internals.varying_size(tokens.shape[1]), internals.varying_size(segments.longest)),
    )


def _to_batch(call: Call, layout: Layout, segments: Segments, output: Any) -> Any:
    def in_batch_shape(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or path[:1] == (POOLED,):
            return leaf
        for axis in (0, 1):  # Gemma 3n stacks several hidden states in front
            if leaf.shape[axis : axis + 2] == (1, segments.distinct):
                return layout.to_batch(leaf, axis)
        if leaf.ndim == 2 and len(leaf) == segments.distinct:  # router logits
            return layout.to_slots(leaf)
        if segments.shares and leaf.is_floating_point() and leaf.ndim == 0:
            raise UnsupportedOnPackedRow("its body sums over tokens, which would count a shared one only once")
        return leaf

    is_in_shape = layout.computes_every_slot and layout.shape[0] == 1
    if not is_in_shape:
        output = map_leaves(in_batch_shape, output)
    if (not is_in_shape or call.way is Way.PER_EXAMPLE) and choices.may_take_gradients_of_hidden_states(call):
        call.isolation.warn_once(
            "The hidden states of this packed batch are copies, so no gradient of the loss passes through them. "
            "If you need gradients with respect to them, use padded batches."
        )
    hand_to_head(call, layout, next(iter(tensors(output).values()), None))
    if _caller_may_expect_a_cache(call) and hasattr(output, "past_key_values"):
        output.past_key_values = NoCache()
    guard.note_packed_pass()
    return output


def _caller_may_expect_a_cache(call: Call) -> bool:
    is_left_open = not call.caller_packed and call.inputs.get("use_cache") is None
    return is_left_open and getattr(call.isolation.model.config.get_text_config(), "use_cache", False)
