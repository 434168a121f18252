"""Where a call enters an isolated model: the outermost `Entry` to be called reads the batch, and picks a path."""

import inspect
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ..batch import BOUNDARY_NAMES, PER_EXAMPLE
from ..batch.contents import Contents, HostCopies, read_contents, stated_offsets, tokens_of
from ..batch.dense_masks import MaskCrossesBoundaries
from ..batch.features import is_media
from ..errors import PackingError
from ..models import internals
from ..training.evaluation import without_repeated_rows
from .body import BodyPass
from .context import Frame, NeedsWholeSegments, current_frame, switch
from .deciding import ADAPTS_BY_ROW
from .head import NoCache, Outer, finish_outer, labels_as_alone
from .inputs import unused_columns
from .patches import Patch
from .policy import ISOLATION, Isolation, bodies
from .recording import record_unchanged
from .routes import Route
from .upkeep import Scan, refit

_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")


class Entry(Patch):
    """On the model, and on each transformers model in it that holds the token embeddings."""

    is_body = False  # models pickled in format version 1 set it only where it is true

    def __init__(self, module: nn.Module, isolation: Isolation, is_body: bool, outermost: bool = False) -> None:
        super().__init__(module, outermost=outermost)
        self.isolation, self.is_body = isolation, is_body

    @cached_property
    def parameters(self) -> dict[str, Any]:
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):  # a patch that names none
            parameters = inspect.signature(type(self.module).forward.__get__(self.module)).parameters.values()
        return {parameter.name: parameter.kind for parameter in parameters}

    @property
    def is_stock(self) -> bool:
        """transformers' own models read only the inputs that they name. Anyone else's may read any in `**kwargs`."""
        return type(self.module).__module__.startswith(("transformers.", "torch."))

    @property
    def __signature__(self) -> inspect.Signature:
        """With `seq_lengths` added, so that Trainer's `remove_unused_columns` keeps that column."""
        signature = inspect.signature(self.__wrapped__)
        extra = inspect.Parameter("seq_lengths", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = {**signature.parameters, extra.name: extra}.values()
        return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))

    @torch.compiler.disable(recursive=False)  # this frame stays Python, and the model that it calls is compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        route = self._plan(args, kwargs)
        while True:
            previous = switch(route.frame)
            try:
                output = route.forward(*route.args, **route.kwargs)
                return _uncompiled(route.finish, output)
            except NeedsWholeSegments as need:
                route = _uncompiled(route.instead, need)
            finally:
                switch(previous)

    def accepted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Without those of our own inputs that the module has no parameter for."""
        open_ended = inspect.Parameter.VAR_KEYWORD in self.parameters.values()
        ours = [PER_EXAMPLE] if open_ended else [PER_EXAMPLE, "use_cache", *BOUNDARY_NAMES]
        if self.is_stock or not open_ended:
            ours.append("position_ids")
        return {name: value for name, value in inputs.items() if name in self.parameters or name not in ours}

    @torch.compiler.disable
    def _plan(self, args: tuple, kwargs: dict[str, Any]) -> Route:
        isolation, frame = self.isolation, current_frame()
        inputs = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        if isolation.removed:
            return Route(frame, self.__wrapped__, args, kwargs)
        as_it_came = Route(Frame(isolation), self.__wrapped__, args, kwargs)
        if frame is None or frame.owner is not isolation:
            return self._plan_outermost(inputs, as_it_came)
        if frame.outer is None or not self.is_body:
            return Route(frame, self.__wrapped__, args, kwargs)
        return BodyPass(self, inputs, frame.outer, as_it_came).plan()

    def _plan_outermost(self, inputs: dict[str, Any], as_it_came: Route) -> Route:
        isolation = self.isolation
        host = HostCopies(inputs.get("input_ids"), inputs.get("labels")) if isolation.wishes.unpads else HostCopies()
        caches = [inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None]
        if not all(map(_is_empty, caches)):
            _refuse_to_continue(inputs, caches, host)
            return as_it_came
        scan = Scan(isolation.model)
        contents = self._read(inputs, host, scan)
        unpads = isolation.wishes.unpads and not caches and inputs.get("use_cache") is not True
        if contents is None:
            if unpads:
                isolation.last_call = None
                isolation.say_once("A batch ran as it came, because its attention_mask is not a 2D padding mask.")
            return as_it_came
        packed = contents.packed or (scan.sharded and self._other_ranks_may_pack(inputs, caches))
        if not (packed or unpads):
            if isolation.wishes.unpads:
                record_unchanged(isolation, contents, "a call that fills a cache is left as it is", announce=False)
            return as_it_came

        fit = refit(isolation, scan, self.module, self)
        if fit is None and packed:
            raise PackingError(ADAPTS_BY_ROW)
        if fit is None:
            record_unchanged(isolation, contents, "its adapter is chosen row by row")
            return as_it_came
        outer = Outer(fit, host, contents, packed, inputs)
        if packed:
            self._refuse_what_cannot_be_packed(outer, caches)
            self._name_what_is_ignored(outer)
        if self.is_body:
            return BodyPass(self, inputs, outer, as_it_came).plan()
        if packed:
            kept = {name: value for name, value in inputs.items() if name not in BOUNDARY_NAMES}
            inputs = self.accepted(without_repeated_rows(kept, self.module) | {"use_cache": False})
        elif self.isolation.model.can_generate():
            inputs = labels_as_alone(inputs, outer, isolation)
        return Route(Frame(isolation, outer), self.__wrapped__, (), inputs, partial(finish_outer, outer, inputs))

    def _read(self, inputs: dict[str, Any], host: HostCopies, scan: Scan) -> Contents | None:
        try:
            return read_contents(inputs, host)
        except MaskCrossesBoundaries:
            # Speculative decoding passes such a mask, with no offsets. It is right if only attention mixes tokens.
            fit = refit(self.isolation, scan, self.module, self)
            if stated_offsets(inputs, host) is not None or not fit or fit.cut_modules or fit.policy.per_example:
                raise
            return None

    def _other_ranks_may_pack(self, inputs: Mapping[str, Any], caches: list[Any]) -> bool:
        """Where only positions mark boundaries, one rank's row may hold a single example. It must still keep step."""
        by_positions = inputs.get("position_ids") is not None and inputs.get("attention_mask") is None
        if not by_positions or caches or inputs.get("use_cache") or self.isolation.in_trial:
            return False
        return not self.isolation.no_packed_rows

    def _refuse_what_cannot_be_packed(self, outer: Outer, caches: list[Any]) -> None:
        if caches:
            raise PackingError("A packed row cannot fill a cache. Drop the cache, or generate from a padded batch.")
        if self.isolation.no_packed_rows and not self.isolation.in_trial:
            raise PackingError(no_packed_rows(self.isolation.model, self.isolation.no_packed_rows))
        for name, value in outer.inputs.items():
            if is_media(name, value):
                raise PackingError(
                    f"This packed batch has {name}, and only text can be packed into rows. Send examples with "
                    "images, video or audio as padded batches; packing.autopack(model) removes their padding."
                )

    def _name_what_is_ignored(self, outer: Outer) -> None:
        for name in unused_columns(self, outer.inputs, outer.contents.shape):
            self.isolation.say_once(
                f"The batch has the column {name!r}, which neither the model nor its own loss uses. If a loss of "
                "yours does, take it out of the batch before you call the model. Otherwise remove the column."
            )
        if outer.inputs.get("output_attentions"):
            self.isolation.say_once("A packed row gives no attention weights. For those, use a padded batch.")


def _enter_a_new_forward(model: Any) -> None:
    """Liger and TRL give a model a new `forward` method when training starts. Calls must still come to us first."""
    isolation, forward = vars(model).get(ISOLATION), vars(model).get("forward")
    is_method = inspect.ismethod(forward) and forward.__self__ is model
    if isolation is not None and is_method and Entry.behind(forward, model) is None:
        Entry(model, isolation, model in bodies(model), outermost=True)


internals.after_forward_is_set(_enter_a_new_forward)


def no_packed_rows(model: Any, reason: str) -> str:
    return (
        f"{type(model).__name__} cannot be packed exactly into rows of several examples, because {reason}. "
        "Give it padded batches, and call packing.autopack(model) to skip their padding."
    )


@torch.compiler.disable
def _uncompiled(function: Any, argument: Any) -> Any:
    return function(argument)


def _is_empty(cache: Any) -> bool:
    try:
        return bool(cache.get_seq_length() == 0)
    except (AttributeError, TypeError, ValueError):  # recurrent and paged caches have no single length
        return False


def _refuse_to_continue(inputs: Mapping[str, Any], caches: list[Any], host: HostCopies) -> None:
    if any(isinstance(cache, NoCache) for cache in caches):
        raise PackingError(NoCache.PROBLEM)
    # Continuous batching states boundaries too, but has its own kind of cache and handles them itself.
    if tokens_of(inputs) is None or any("Paged" in type(cache).__name__ for cache in caches):
        return
    offsets = stated_offsets(inputs, host)
    if offsets is not None and len(offsets) > 2:
        raise PackingError("A packed row cannot follow a cache or a tuned prefix. Use padded batches, or LoRA.")
