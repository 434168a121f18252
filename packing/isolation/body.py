"""One call of the model's body: from the batch's shape to one row, through the layers, and back."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..batch import boundary_inputs
from ..batch.contents import Contents, read_contents, tokens_of
from ..batch.features import is_media
from ..errors import PackingError
from ..segments import Segments
from . import guard, sharding
from .attention.operator import encode
from .context import Call, Frame, NeedsWholeSegments, varying_size, watch_backward
from .cutting import EachSegment
from .deciding import POOLED, slow_but_exact
from .head import NoCache, Outer, Spread
from .inputs import BodyInputs
from .policy import bodies
from .recording import record_packed, record_unchanged
from .routes import Route
from .splitting import send
from .trees import Path, map_leaves, tensors

if TYPE_CHECKING:
    from .entry import Entry

_MARKS_FOR_ONE_PASS = ("token_type_ids", "visual_pos_masks")  # models use these for single tokens, or in the mask
_LEAST_SHARE = 0.03  # of the real tokens; below it, sharing costs more than it saves


class BodyPass:
    """Plans the route of one call: as it came, once per example, or in one pass with or without sharing."""

    def __init__(self, entry: "Entry", inputs: dict[str, Any], outer: Outer, as_it_came: Route) -> None:
        self.entry, self.inputs, self.outer, self.as_it_came = entry, inputs, outer, as_it_came
        self.isolation, self.policy = entry.isolation, outer.fit.policy
        self.contents: Contents = outer.contents
        self.positions = (outer.inputs if outer.packed else inputs).get("position_ids")

    def plan(self) -> Route:
        self.outer.body_ran = True
        if self.outer.packed:
            tokens = tokens_of(self.inputs)
            if tokens is None or tokens.shape[:2] != self.contents.shape:
                raise PackingError("The model changes the number of tokens before its layers, so it cannot be packed.")
        elif any(is_media(*item) for item in self.inputs.items()) and self._has_inner_body():
            return replace(self.as_it_came, frame=Frame(self.isolation, self.outer))  # it merges images and text first
        else:
            why = self._why_not_unpad()
            if self._on_any_rank(why is not None):
                return self._unchanged(why or "another rank's batch had to")

        marks = [name for name in self.kinds.may_mark if self._marks_a_token(name)]
        per_example = self.policy.per_example or self._why_per_example(marks)
        if per_example:
            return self._per_example(per_example)
        segments, did_less = self._shared(marks)
        if segments.distinct == self.contents.size and not self.outer.packed and not self.outer.fit.sharded:
            return self._unchanged(did_less, announce=False)  # nothing to gain
        return self._one_pass(segments, bool(marks), did_less)

    @property
    def kinds(self) -> BodyInputs:
        return BodyInputs.of(self.entry, self.inputs, self.contents.shape)

    # Whether, and how far, to pack.

    def _has_inner_body(self) -> bool:
        return bodies(self.isolation.model)[-1] is not self.entry.module

    def _why_not_unpad(self) -> str | None:
        """For a padded batch. It is read again here, as the outer part may have added tokens or positions."""
        inputs, mask = self.inputs, self.inputs.get("attention_mask")
        if mask is None:  # RWKV's head keeps it from the body
            mask = self.outer.inputs.get("attention_mask")
        contents = read_contents({**inputs, "attention_mask": mask}, self.outer.host)
        if contents is None:
            return "the model builds its own attention mask for it"
        self.contents = contents
        if self.outer.inputs.get("start_positions") is not None:
            return "the loss of a span is taken over all slots of a row"
        if inputs.get("labels") is not None and "labels" in self.entry.parameters:
            return "the model computes its loss inside its body"
        if inputs.get("output_attentions") or getattr(self.isolation.model.config, "output_attentions", False):
            return "attention weights were asked for"
        if len(contents.segments) < contents.shape[0]:
            return "a row holds only padding"
        if (~contents.follows[contents.slots]).sum() > len(contents.segments):
            return "a row has padding between its tokens"
        by_row = self.kinds.by_row
        return f"it has {by_row[0]}, which belongs to whole rows" if by_row else None

    def _marks_a_token(self, name: str) -> bool:
        return self._on_any_rank(bool(self.outer.host[self.inputs[name]].any()))

    def _on_any_rank(self, fact: bool) -> bool:
        return bool(sharding.largest_on_any_rank(int(fact), self.entry.module)) if self.outer.fit.sharded else fact

    def _why_per_example(self, marks: list[str]) -> str | None:
        mask = self.outer.inputs.get("attention_mask")
        if torch.is_tensor(mask) and mask.ndim == 4 and self._on_any_rank(self.contents.own_masks is not None):
            return "it has a 4D attention_mask that is not plainly causal within each example"
        unknown = [name for name in marks if name not in _MARKS_FOR_ONE_PASS]
        return f"it has {unknown[0]}, whose effect on other tokens is unknown" if unknown else None

    def _shared(self, marks: list[str]) -> tuple[Segments, str | None]:
        """The segments with their shared prefixes, or without them and with the reason."""
        whole = self.contents.segments
        if not self.isolation.wishes.shares or len(whole) == 1:
            return whole, None
        if self.policy.no_sharing:
            return whole, f"no prefix is shared, because {self.policy.no_sharing}"
        if self.outer.fit.noisy_embeddings:
            return whole, "NEFTune gives each example noise of its own, so nothing is shared"
        given = self.kinds.per_token
        if marks or any(value.is_floating_point() for value in given.values()) or "input_ids" not in given:
            return whole, "prefixes are shared only where the token ids are all that the model is given"

        columns = [self.outer.host[given["input_ids"]].ravel()]
        if self.contents.own_positions:
            positions = np.broadcast_to(self.outer.host[self.positions], self._position_shape())
            columns += list(positions.reshape(-1, self.contents.size))
        tokens = np.stack(columns, 1)[self.contents.slots]
        shared = Segments.sharing([tokens[place] for place in whole.slices])
        if shared.shares and shared.distinct > (1 - _LEAST_SHARE) * shared.total:
            return whole, f"under {_LEAST_SHARE:.0%} of the tokens are in shared prefixes, too few to gain from"
        return shared, None

    # The three ways to run.

    def _unchanged(self, why: str | None, announce: bool = True) -> Route:
        record_unchanged(self.isolation, self.contents, why, announce=announce)
        return self.as_it_came

    def _per_example(self, why: str) -> Route:
        contents = self.contents
        right_padded = (contents.slots[contents.segments.offsets[:-1]] % contents.shape[1] == 0).all()
        may_share_a_call = self.policy.whole.stack or not self.policy.per_example  # experts with a capacity may not
        if right_padded and may_share_a_call and not self.outer.packed and not self.outer.fit.sharded:  # it is faster
            return self._unchanged(why, announce=not self.policy.per_example)
        if not self.policy.per_example:
            self.isolation.say_once(f"A batch ran once per example, which is exact but slower, because {why}.")
        spread = Spread(contents, contents.segments)
        row = self._row(spread)
        if contents.own_masks is not None:
            row["attention_mask"] = EachSegment(contents.own_masks)
        call = self._call(contents.segments, row, [self.entry.module])
        run = partial(self.policy.whole.run, rounds=call.lockstep.get(self.entry.module))
        arguments = (self.entry.__wrapped__, (), self.entry.accepted(row), call)
        return Route(Frame(self.isolation, call=call), run, arguments, {}, partial(self._finish, call, spread, why))

    def _one_pass(self, segments: Segments, marked: bool, did_less: str | None) -> Route:
        spread = Spread(self.contents, segments)
        row = self._row(spread)
        call = self._call(segments, row, self.outer.fit.cut_modules)
        call.marked = marked
        call.passes_boundaries = self.policy.passes_boundaries and not segments.shares
        added = boundary_inputs(segments) if call.passes_boundaries else {}
        if "position_ids" not in row and self.policy.passes_positions:
            added["position_ids"] = torch.from_numpy(segments.position_ids[segments.distinct_tokens])[None]
        if row.get("token_type_ids") is None and self.policy.passes_token_types:
            added["token_type_ids"] = torch.zeros(1, segments.distinct, dtype=torch.long)
        device = call.offsets.device
        for name, value in added.items():
            row[name] = send(value, device) if torch.is_tensor(value) else value
        # All ones: transformers then asks for the mask of a single example, with no boundaries mixed in.
        row["attention_mask"] = torch.ones(1, segments.distinct, dtype=torch.long, device=device)
        finish, instead = partial(self._finish, call, spread, did_less), partial(self._instead, call)
        frame = Frame(self.isolation, call=call)
        return Route(frame, self.entry.__wrapped__, (), self.entry.accepted(row), finish, instead)

    def _instead(self, call: Call, need: NeedsWholeSegments) -> Route:
        """A layer took a branch that the trial rows did not reach."""
        isolation = self.isolation
        if isolation.in_trial:
            raise need
        if call.marked:
            return self._per_example(str(need))
        if self.outer.fit.sharded:
            raise PackingError(
                f"This row cannot run in one pass, because {need}, and one rank of a sharded model cannot change its "
                "way alone. Train this model with DDP, or on padded batches."
            )
        if call.shares:
            self.policy = replace(self.policy, no_sharing=str(need))  # for this call only
            isolation.say_once(f"A batch shared no prefixes, because {need}.")
            return self.plan()
        self.policy = isolation.policy = replace(self.policy, per_example=str(need), no_sharing=str(need))
        isolation.say_once(slow_but_exact(isolation.model, str(need)))
        return self._per_example(str(need))

    # To the row, and back.

    def _position_shape(self) -> tuple[int, ...]:
        assert self.positions is not None
        return (*self.positions.shape[:-2], *self.contents.shape)

    def _row(self, spread: Spread) -> dict[str, Any]:
        inputs = self.kinds
        row = inputs.constant | {name: spread.collect(value) for name, value in inputs.per_token.items()}
        # Positions from 0 in a packed row only mark its boundaries. In a padded batch, the caller chose them.
        chosen = self.contents.own_positions or not (self.outer.packed or self.policy.passes_positions)
        if chosen and self.positions is not None:
            positions = self.positions.expand(self._position_shape())
            row["position_ids"] = spread.collect(positions, positions.ndim - 2)
        return row | {"use_cache": False}

    def _call(self, segments: Segments, row: dict[str, Any], cut_modules: list[Any]) -> Call:
        fit, tokens = self.outer.fit, tokens_of(row)
        assert tokens is not None
        kernel = self.isolation.wishes.kernel
        call = Call(
            segments,
            encode(segments),
            send(torch.from_numpy(segments.offsets), tokens.device),
            (varying_size(segments.distinct), varying_size(segments.longest)),
            segments.shares,
            fit.configs,
            "sdpa" if kernel == "auto" and self.policy.no_fused_kernel else kernel,
            fit.loaded_with,
            {} if self.isolation.in_trial else self.policy.sights,
            tuple(name for name in row if name not in self.entry.parameters),
        )
        in_step = [module for module in cut_modules if fit.sharded and sharding.holds_shards(module)]
        if in_step:
            call.lockstep = dict.fromkeys(in_step, sharding.largest_on_any_rank(len(segments), self.entry.module))
        return call

    def _finish(self, call: Call, spread: Spread, did_less: str | None, output: Any) -> Any:
        def to_batch(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or path[:1] == (POOLED,):
                return leaf
            for axis in (0, 1):  # Gemma 3n stacks several hidden states in front
                if leaf.shape[axis : axis + 2] == (1, call.tokens):
                    return spread.spread(leaf.squeeze(axis), axis).unflatten(axis, spread.shape)
            if leaf.ndim == 2 and len(leaf) == call.tokens:  # router logits
                return spread.spread(leaf)
            if call.shares and leaf.is_floating_point() and leaf.ndim == 0:
                raise NeedsWholeSegments("its body sums over tokens, which would count a shared one only once")
            return leaf

        for tensor in tensors(output).values():
            if tensor.requires_grad:
                watch_backward(tensor, call)
        if not (spread.is_identity and spread.shape[0] == 1):
            output = map_leaves(to_batch, output)
        self.outer.expect_head(spread, next(iter(tensors(output).values()), None))
        if self._caller_may_expect_a_cache() and hasattr(output, "past_key_values"):
            output.past_key_values = NoCache()
        record_packed(self.isolation, self.outer.fit, self.contents, call, did_less)
        guard.note_packed_pass()
        return output

    def _caller_may_expect_a_cache(self) -> bool:
        by_default = getattr(self.isolation.model.config.get_text_config(), "use_cache", False)
        left_open = not self.outer.packed and self.outer.inputs.get("use_cache") is None
        return by_default and left_open
