"""The packed forward pass: from the batch's shape to one row, through the layers, and back.

    the batch    [_ a b c]     the row    [a b c d e]     the output    [a a b c]
                 [a b d e]                                              [a b d e]

The model's own `forward` runs as usual. Only its call of the body, which is all but the head, is replaced.
"""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..core.batch import BOUNDARY_NAMES, BatchContents, is_media, read_contents, tokens_of
from ..core.collate import boundary_inputs
from ..core.errors import PackingError
from ..core.segments import Segments
from ..models import internals, sharding
from ..models.anatomy import bodies
from ..models.devices import HOW_TO_USE_ONE_GPU, is_accelerator, send
from ..models.experiments import has_dropout
from ..models.tensors import Path, map_leaves, tensors
from ..planning.steps import LEAST_SHARE
from .call import (
    BodyInputs,
    Call,
    Layout,
    PackedRow,
    PackingMode,
    Passthrough,
    Request,
    UnsupportedOnAllRanks,
    UnsupportedOnPackedRow,
    current_scope,
    entered,
    follow_into_backward,
)
from .head import NoCache, hand_to_head, why_labels_need_padding, why_masked_tokens_matter, zero_loss_without_targets
from .layers import adds_neftune_noise
from .per_segment import EachSegment, run_per_segment
from .state import NOTHING_TO_SAVE, Isolation, LastCall, Patch, cut_of


def run_packed(call: Call, request: Request) -> Any:
    """Run the whole model on `call.inputs`. When its code calls the body, the body's `Entry` calls `run_body`."""
    inputs = dict(call.inputs)
    if request.is_body:  # the user called the body directly, so there is no head
        return run_body(call, request.with_inputs(inputs))

    if call.caller_packed:  # the body finds the boundaries in `call`
        inputs = {name: value for name, value in inputs.items() if name not in BOUNDARY_NAMES}
        inputs = request.accepted(inputs | {"use_cache": False})
        mask = inputs.get("attention_mask")
        if torch.is_tensor(mask) and mask.ndim == 2:  # it may number the examples, and a loss may weigh tokens by it
            inputs["attention_mask"] = (mask != 0).to(mask.dtype)
    with entered(call):
        output = request.run_with(inputs)
    if call.outcome is None and call.caller_packed:
        raise PackingError(BYPASSED)
    if call.outcome is None:
        raise UnsupportedOnAllRanks("the model's forward does not go through its body")
    if call.caller_packed:
        zero_loss_without_targets(output, inputs.get("labels"))
    return output


def run_unpacked(isolation: Isolation, request: Request) -> Any:
    """As the untouched model would."""
    with entered(Passthrough(isolation)):
        return request.run_unchanged()


POOLED = "pooler_output"  # the one output of a body that has an entry for each example
_LAYOUT_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


def run_body(call: Call, request: Request) -> Any:
    """Run the body on the batch in `request`, and return its output in the batch's shape."""
    if _merges_images_first(call, request):
        with entered(call):  # its text decoder is a body too, and comes back here
            return request.run_unchanged()
    inputs = _read_inputs(call, request)
    flags = flags_in_use(call, inputs)
    if why := why_per_example(call, flags):
        return _per_example(call, request, inputs, why)

    segments, why_unshared = call.contents.segments, call.why_no_faster
    if call.mode.shares or not why_unshared:
        only_ids = not flags and not any(value.is_floating_point() for value in inputs.per_token.values())
        shared, why_unshared = shared_prefixes(call, request.inputs, only_ids)
        segments = shared if call.mode.shares else segments
    if call.mode.is_served and call.step is not None and not flags:
        output = call.step.serve(call, request, inputs, segments)
        if output is not None:
            return _to_batch(call, Layout(call.contents, segments), segments, output)
    return _one_pass(call, request, inputs, segments, bool(flags), why_unshared)


def _merges_images_first(call: Call, request: Request) -> bool:
    has_media = any(is_media(name, value) for name, value in request.inputs.items())
    return has_media and request.module is not bodies(call.isolation.model)[-1]


def _read_inputs(call: Call, request: Request) -> BodyInputs:
    """The body's inputs. The model's outer part may have changed the batch since the `Entry` read it."""
    if call.caller_packed:
        tokens = tokens_of(request.inputs)
        if tokens is None or tuple(tokens.shape[:2]) != call.contents.shape:
            raise PackingError("The model changes the number of tokens before its layers, so it cannot be packed.")
        return BodyInputs(request, call.contents.shape)

    mask = request.inputs.get("attention_mask")
    given = {**request.inputs, "attention_mask": call.inputs.get("attention_mask") if mask is None else mask}  # RWKV
    is_unchanged = all(given.get(name) is call.inputs.get(name) for name in _LAYOUT_INPUTS)
    contents = call.contents if is_unchanged else read_contents(given, call.host)
    call.contents = contents or call.contents
    inputs = BodyInputs(request, call.contents.shape)

    why: str | None
    if call.outcome is not None:
        why = "the model's forward calls its body twice"
    elif contents is None:
        why = "the model builds its own attention mask for it"
    elif request.inputs.get("labels") is not None and "labels" in request.parameters:
        why = "the model computes its loss inside its body"
    elif inputs.by_row:
        why = f"it has {inputs.by_row[0]}, which belongs to whole rows"
    else:
        why = why_not_one_example_per_row(contents)
    if why := call.problem_on_any_rank(why):
        raise UnsupportedOnAllRanks(why)
    return inputs


def _one_pass(
    call: Call, request: Request, inputs: BodyInputs, segments: Segments, has_flags: bool, why_unshared: str | None
) -> Any:
    layout = Layout(call.contents, segments)
    row, output = run_row(call, request, _to_row(call, request, inputs, layout), segments, has_flags)
    output = _to_batch(call, layout, segments, output)
    call.outcome = outcome_of(call, row, why_unshared)
    return output


def run_row(
    call: Call,
    request: Request,
    row_inputs: dict[str, Any],
    segments: Segments,
    has_flags: bool = False,
    kv_cache: Any = None,
) -> tuple[PackedRow, Any]:
    """One pass of the body on a row. `row_inputs` hold its distinct tokens, except any that are in `kv_cache`."""
    policy = call.policy
    row = _describe_row(call, request, row_inputs, segments, call.scan.cut_modules, has_flags, kv_cache)

    added = boundary_inputs(segments) if row.gives_boundaries else {}
    if "position_ids" not in row_inputs and policy.gives_positions:
        added["position_ids"] = torch.from_numpy(segments.position_ids[segments.distinct_tokens[-row.tokens :]])[None]
    if row_inputs.get("token_type_ids") is None and policy.gives_token_types:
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
    """The slow path: the whole body runs once for each example."""
    policy, contents = call.policy, call.contents
    if call.mode is not PackingMode.PER_EXAMPLE:
        raise UnsupportedOnAllRanks(why)

    layout = Layout(contents, contents.segments)
    row_inputs = _to_row(call, request, inputs, layout)
    if contents.own_masks is not None:
        row_inputs["attention_mask"] = EachSegment(contents.own_masks)
    row = _describe_row(call, request, row_inputs, contents.segments, [request.module], has_flags=False)
    rounds = row.lockstep.get(request.module)
    output = run_per_segment(policy.body_cut, request.forward, (), request.accepted(row_inputs), row, rounds)
    follow_into_backward(tensors(output).values(), row, range(0))
    output = _to_batch(call, layout, contents.segments, output)
    call.outcome = outcome_of(call, row, why)
    return output


# From the batch to the row, and back.


def _positions(call: Call, request: Request) -> Tensor | None:
    """A model's outer part may drop a packed row's positions, or work out those of a padded batch."""
    return (call.inputs if call.caller_packed else request.inputs).get("position_ids")


def _to_row(call: Call, request: Request, inputs: BodyInputs, layout: Layout) -> dict[str, Any]:
    """The body's inputs, with each (B, T) tensor reduced to the distinct tokens, (1, N)."""
    row_inputs = inputs.constant | {name: layout.to_row(value) for name, value in inputs.per_token.items()}
    positions = _positions(call, request)
    # RoBERTa does not count from 0, so to pass it 0, 1, 2, ... is a choice. In a packed row they only mark boundaries.
    replace_own_numbering = not call.caller_packed and not call.policy.gives_positions
    if positions is not None and (call.contents.own_positions or replace_own_numbering):
        each_slot = positions.expand(*positions.shape[:-2], *layout.shape)
        row_inputs["position_ids"] = layout.to_row(each_slot, each_slot.ndim - 2)
    return row_inputs | {"use_cache": False}


def _describe_row(
    call: Call,
    request: Request,
    row_inputs: dict[str, Any],
    segments: Segments,
    cut_modules: list[Any],
    has_flags: bool,
    kv_cache: Any = None,
) -> PackedRow:
    isolation, policy = call.isolation, call.policy
    tokens = tokens_of(row_inputs)
    assert tokens is not None
    in_lockstep = [module for module in cut_modules if call.scan.is_sharded and sharding.holds_shards(module)]
    most_examples = sharding.largest_on_any_rank(len(segments), request.module) if in_lockstep else 0
    return PackedRow(
        isolation=isolation,
        segments=segments,
        input_ids=row_inputs.get("input_ids"),
        kv_cache=kv_cache,
        shares=segments.shares,
        configs=call.scan.configs,
        kernel=call.options.kernel,
        loaded_with=internals.own_attention_implementation(isolation.model.config),
        patterns=policy.patterns,
        input_names=tuple(name for name in row_inputs if name not in request.parameters),
        has_flagged_tokens=has_flags,
        gives_boundaries=policy.gives_boundaries and not segments.shares,
        lockstep=dict.fromkeys(in_lockstep, most_examples),
        encoded=torch.from_numpy(segments.to_array()),
        offsets=send(torch.from_numpy(segments.offsets), tokens.device),
        sizes=(internals.varying_size(tokens.shape[1]), internals.varying_size(segments.longest)),
    )


def _to_batch(call: Call, layout: Layout, segments: Segments, output: Any) -> Any:
    """The body's output, with each (1, N) tensor spread over the batch's shape again."""

    def in_batch_shape(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or path[:1] == (POOLED,):
            return leaf
        for axis in (0, 1):  # Gemma 3n stacks several hidden states in front
            if leaf.shape[axis : axis + 2] == (1, segments.distinct):
                return layout.to_batch(leaf, axis)
        if leaf.ndim == 2 and len(leaf) == segments.distinct:  # router logits
            return layout.to_slots(leaf)
        if segments.shares and leaf.is_floating_point() and leaf.ndim == 0:
            raise UnsupportedOnPackedRow("the model's body sums over tokens, which would count a shared one only once")
        return leaf

    is_in_shape = layout.computes_every_slot and layout.shape[0] == 1
    if not is_in_shape:
        output = map_leaves(in_batch_shape, output)
    if (not is_in_shape or call.mode is PackingMode.PER_EXAMPLE) and may_take_gradients_of_hidden_states(call):
        call.isolation.warn_once(
            "The hidden states of this packed batch are copies, so no gradient of the loss passes through them. "
            "If you need gradients with respect to them, use padded batches."
        )
    hand_to_head(call, layout, next(iter(tensors(output).values()), None))
    if _caller_may_expect_a_cache(call) and hasattr(output, "past_key_values"):
        output.past_key_values = NoCache()
    _note_packed_pass()
    return output


def _caller_may_expect_a_cache(call: Call) -> bool:
    is_left_open = not call.caller_packed and call.inputs.get("use_cache") is None
    return is_left_open and getattr(call.isolation.model.config.get_text_config(), "use_cache", False)


def outcome_of(call: Call, row: PackedRow, fallback_reason: str | None) -> LastCall:
    isolation, kernels = call.isolation, dict(row.kernels)
    if is_accelerator(row.offsets.device):
        _warn_of_loops(call, row)
    if not kernels and isolation.last_call:  # compiled code chooses its kernel only while it is traced
        kernels = isolation.last_call.kernels
    return LastCall(call.contents.size, row.segments.total, row.segments.distinct, fallback_reason, kernels)


def _warn_of_loops(call: Call, row: PackedRow) -> None:
    """A call for each segment costs a CPU nothing, but slows a GPU down."""
    for module in call.scan.cut_modules:
        cut = cut_of(module)
        if cut is not None and not (cut.takes_boundaries and row.gives_boundaries):
            name = type(module).__name__
            call.isolation.warn_once(f"{name} runs once per segment, which is slower on a GPU, because {cut.reason}.")


# What the inputs allow: losing the padding, running in one pass, and sharing prefixes.


_KNOWN_FLAGS = ("token_type_ids", "visual_pos_masks")  # models use these for single tokens, or in the mask


def modes_to_try(call: Call) -> list[PackingMode]:
    """The fastest first. A step adds its own modes in front."""
    if call.policy.why_per_example:
        return [PackingMode.PER_EXAMPLE]
    shares = call.on_any_rank(shared_prefixes(call, call.inputs)[0].shares)
    return [*[PackingMode.SHARED] * shares, PackingMode.ONE_PASS, *[PackingMode.PER_EXAMPLE] * call.caller_packed]


def why_keep_padding(call: Call, request: Request) -> str | None:
    """Why a padded batch must run unpacked, or None."""
    if why := why_not_one_example_per_row(call.contents):
        return why
    if _asks_for(call, "output_attentions"):
        return "attention weights were asked for"
    if may_take_gradients_of_hidden_states(call):
        return "its hidden states or their gradients were asked for in training, and those belong to whole rows"
    return why_labels_need_padding(call) or why_masked_tokens_matter(call, request)


def why_not_one_example_per_row(contents: BatchContents) -> str | None:
    if len(contents.segments) < contents.shape[0]:
        return "a row holds only padding"
    if (~contents.follows[contents.slots]).sum() > len(contents.segments):
        return "a row has padding between its tokens"
    return None


def why_nothing_is_gained(call: Call) -> str | None:
    """Why a padded batch is as exact and as fast unpacked, or None."""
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


def flags_in_use(call: Call, inputs: BodyInputs) -> list[str]:
    """The names of the inputs such as `token_type_ids` that are not all zero."""
    return [name for name in inputs.token_flags if call.on_any_rank(call.host[inputs.per_token[name]].any())]


def why_per_example(call: Call, flags: list[str]) -> str | None:
    if call.policy.why_per_example or call.mode is PackingMode.PER_EXAMPLE:
        return call.policy.why_per_example or call.why_no_faster
    if call.on_any_rank(call.contents.own_masks):
        return "it has a 4D attention_mask that is not plainly causal within each example"
    unknown = [name for name in flags if name not in _KNOWN_FLAGS]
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
    """The segments with their shared prefixes. If none may be shared, the plain segments and the reason."""
    unshared, ids = call.contents.segments, inputs.get("input_ids")
    if not call.options.share_prefixes or len(unshared) == 1:
        return unshared, None
    if why := why_no_sharing(call):
        return unshared, why
    if ids is None or not only_ids:
        return unshared, "prefixes are shared only where the token ids are all that the model is given"

    key = (id(ids), id(call.contents), call.isolation.has_unknown_randomness)
    if key not in call.trees:
        examples = _tokens_of_each_example(call, ids, inputs.get("position_ids", call.inputs.get("position_ids")))
        numbered = numbered_by_repeat(examples)
        separate_repeats = numbered is not examples and is_random(call.isolation)
        call.trees[key] = Segments.sharing(numbered if separate_repeats else examples)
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
    return [tokens[span] for span in contents.segments.slices]


def is_random(isolation: Isolation) -> bool:
    """Whether dropout, or anything else that is random, is switched on."""
    return has_dropout(isolation.model) or (isolation.has_unknown_randomness and isolation.model.training)


def numbered_by_repeat(examples: list[NDArray]) -> list[NDArray]:
    """Keep repeats of a whole example from sharing tokens with it.

    Under dropout a repeat is there to get another draw, as in R-Drop and SimCSE. So each token gets the number of
    times that its example has come before. If nothing repeats, the result is `examples` itself.
    """
    seen: Counter[bytes] = Counter()
    repeats = []
    for example in examples:
        repeats.append(seen[key := example.tobytes()])
        seen[key] += 1
    if not any(repeats):
        return examples
    return [np.column_stack([own, np.full(len(own), number)]) for own, number in zip(examples, repeats, strict=True)]


# A guard. If another library replaces `forward`, a packed row goes round all of the above. Hooks survive that, so two
# hooks check that a packed row had a packed pass.


_guard_state = threading.local()
BYPASSED = (
    "Something has replaced a forward method of this model since it was isolated, so the examples of this row could "
    "read each other. Call packing.isolate(model) again, after every other library has patched the model."
)


def _note_packed_pass() -> None:
    _guard_state.packed_pass = True


def add_guard(module: nn.Module) -> None:
    remove_guard(module)
    module.register_forward_pre_hook(before_call)
    module.register_forward_hook(after_call, with_kwargs=True)


def remove_guard(module: nn.Module) -> None:
    internals.remove_hooks(module, [before_call, after_call])


def _may_be_bypassed(module: nn.Module) -> bool:
    return not torch.compiler.is_compiling() and current_scope() is None and Patch.on(module) is None


def before_call(module: nn.Module, args: tuple) -> None:
    if internals.is_replica(module):  # its `forward` would still call the original, on the first GPU
        raise PackingError(
            "An isolated model cannot run under nn.DataParallel, which Trainer uses when plain python sees several "
            f"GPUs. Start with torchrun, or {HOW_TO_USE_ONE_GPU}."
        )
    if _may_be_bypassed(module):
        _guard_state.packed_pass = False


def after_call(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    if _may_be_bypassed(module) and not getattr(_guard_state, "packed_pass", False):
        contents = read_contents({"input_ids": args[0] if args else None, **kwargs})
        if contents is not None and contents.packed:
            raise PackingError(BYPASSED)
