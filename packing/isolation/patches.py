"""The objects that stand in for a module's `forward`, checkpoint function or noise hook on an isolated model.

They replace `forward` because hooks are not enough: PEFT calls it directly. They are plain objects, not closures,
and know only their own module. So `copy.deepcopy` and `torch.save` of a model or of a part give an isolated copy.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..models import internals
from .context import current_call, current_frame, refuse_unfollowed_checkpoint, switch
from .cutting import Cut
from .policy import DECISION, Decision, cut_of

Kind = TypeVar("Kind", bound="Patch")
_PLACES = ("forward", internals.FORWARD_BENEATH_HOOKS)


class Patch:
    """Stands in for `module.forward`, and looks like that bound method to `inspect` and to Accelerate."""

    def __init__(self, module: nn.Module, *, outermost: bool = False) -> None:
        """Unless `outermost`, it goes beneath Accelerate's device hooks, and so outlives their removal."""
        self.module = module
        hooked = internals.FORWARD_BENEATH_HOOKS in vars(module)
        place = internals.FORWARD_BENEATH_HOOKS if hooked and not outermost else "forward"
        self._earlier = vars(module).get(place)  # another library's patch
        vars(module)[place] = self

    @classmethod
    def on(cls: type[Kind], module: nn.Module) -> Kind | None:
        """The patch of this kind that the module's `forward` leads to, if any."""
        attributes = vars(module)
        above, beneath = (attributes.get(place) for place in _PLACES)
        return cls.behind(above, module) or cls.behind(beneath, module)

    @classmethod
    def behind(cls: type[Kind], forward: Any, module: nn.Module) -> Kind | None:
        """The module's patch of this kind that `forward` is, or that it wraps."""
        while forward is not None:
            found = getattr(forward, "patch", forward)
            if isinstance(found, cls) and found.module is module:
                return found
            forward = getattr(found, "__wrapped__", None)
        return None

    def remove(self) -> None:
        """A patch that another library has wrapped stays where it is, and must then do nothing."""
        attributes = vars(self.module)
        for place in _PLACES:
            if attributes.get(place) is not self:
                continue
            if self._earlier is None and place == "forward":
                del attributes[place]
            else:
                attributes[place] = self.__wrapped__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._earlier or type(self.module).forward.__get__(self.module)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate's mixed precision wraps this, and later binds it to the module again."""

        def forward(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        signature = inspect.signature(self)
        module = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        with_module = signature.replace(parameters=[module, *signature.parameters.values()])
        vars(forward).update(patch=self, __signature__=with_module)
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class PerSegment(Patch):
    """On a module that mixes tokens: within a packed call, it runs once per segment."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cut, call = cut_of(self.module), current_call()
        if cut is not None and current_frame() is None:
            refuse_unfollowed_checkpoint()
        if cut is None or call is None or (cut.takes_boundaries and call.passes_boundaries):
            return self.__wrapped__(*args, **kwargs)
        return cut.run(self.__wrapped__, args, kwargs, call, call.lockstep.get(self.module))


def set_cut(module: nn.Module, cut: Cut | None) -> None:
    """Record the decision on the module, and patch it or unpatch it to match."""
    vars(module)[DECISION] = Decision(cut)
    patch = PerSegment.on(module)
    if cut is not None and patch is None:
        PerSegment(module)
    elif cut is None and patch is not None:
        patch.remove()


class FollowedCheckpoint:
    """A layer's checkpoint function, made to recompute the layer in the frame in which it first ran."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        frame = current_frame()

        def in_that_frame(*args: Any, **kwargs: Any) -> Any:
            if current_frame() is frame:  # always so in a compiled graph, which does its own recomputing
                return function(*args, **kwargs)
            previous = switch(frame)
            try:
                return function(*args, **kwargs)
            finally:
                switch(previous)

        return self.checkpoint(in_that_frame, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Others read the options of a `functools.partial` here, such as `keywords["use_reentrant"]`."""
        if name not in ("func", "args", "keywords"):
            raise AttributeError(name)
        return getattr(self.checkpoint, name)


class NoisePerExample:
    """NEFTune's hook on the embeddings. It scales its noise by the input's length, which must be the example's."""

    def __init__(self, hook: Callable[..., Tensor]) -> None:
        self.hook = hook

    @torch.compiler.disable
    def __call__(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        call = current_call()
        if call is None or not module.training or output.shape[:2] != (1, call.segments.total):
            return self.hook(module, inputs, output)
        lengths = torch.from_numpy(call.segments.lengths[call.segments.segment_ids])
        sizes = module.neftune_noise_alpha * (lengths * output.shape[2]).rsqrt()
        sizes = sizes.to(output.device, output.dtype, non_blocking=True)
        return output + torch.empty_like(output).uniform_(-1, 1) * sizes[:, None]


def __getattr__(name: str) -> Any:
    """Models pickled in format version 1 look for these two classes here."""
    homes = {"Entry": ".entry", "Isolation": ".policy"}
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(homes[name], __package__), name)
