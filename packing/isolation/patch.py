"""The base of the objects that stand in for a module's `forward`.

They replace `forward` because hooks are not enough: PEFT calls it directly. They are plain objects, not closures, so
`copy.deepcopy` and `torch.save` of an isolated model give an isolated copy.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from ..models import internals

Kind = TypeVar("Kind", bound="Patch")
_PLACES = ("forward", internals.FORWARD_BENEATH_HOOKS)


class Patch:
    """Stands in for `module.forward`, and looks like that bound method to `inspect` and to Accelerate."""

    __name__ = "forward"
    __call__: Callable[..., Any]  # each kind of patch has its own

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
        """If another library has wrapped this patch, it cannot be taken out. It must then only pass calls on."""
        attributes = vars(self.module)
        for place, value in list(attributes.items()):  # Accelerate keeps copies of `forward` under other names
            if value is not self and not self._is_bound_as(value):
                continue
            if self._earlier is None and place == "forward":
                del attributes[place]
            else:
                attributes[place] = self.__wrapped__

    def _is_bound_as(self, value: Any) -> bool:
        """Whether it is `__func__` bound to the module. A wrapper around that has copied its attributes."""
        is_bare = inspect.ismethod(value) and not hasattr(value, "__wrapped__")
        return is_bare and getattr(value, "patch", None) is self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._earlier or type(self.module).forward.__get__(self.module)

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
