"""The hooks that a user has put on a model, as opposed to those of the libraries that load, shard and train it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any, NamedTuple

_OURS = __name__.partition(".")[0] + "."  # in another program's environment, this package has another name
_LIBRARIES = ("torch.", "transformers", "accelerate.", "peft.", "deepspeed.", "bitsandbytes.", _OURS)


class Hook(NamedTuple):
    table: dict[int, Any]  # the module's live table of hooks
    key: int
    function: Callable[..., Any]


def is_users(function: Any) -> bool:
    return not (getattr(_innermost(function), "__module__", None) or "").startswith(_LIBRARIES)


def code_of(function: Any) -> Any:
    """What stays the same when a hook or a wrapper is made anew for each call."""
    function = _innermost(function)
    return getattr(function, "__code__", type(function))


def _innermost(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


@contextmanager
def replaced(hooks: Iterable[Hook], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Each hook's place is taken by `stand_in(hook, *its arguments)`."""
    hooks = [hook for hook in hooks if hook.key in hook.table]
    for hook in hooks:
        hook.table[hook.key] = partial(stand_in, hook.function)
    try:
        yield
    finally:
        for hook in hooks:
            hook.table[hook.key] = hook.function  # also one that has removed itself: its real call is still to come


def muted(hooks: Iterable[Hook]) -> Any:
    return replaced(hooks, lambda *_, **__: None)


@contextmanager
def forgetting(hooks: Iterable[Hook]) -> Iterator[None]:
    """Afterwards, the lists, dicts and variables that these hooks write to are as they were."""
    holders = {id(holder): holder for hook in hooks for holder in _holders(hook.function)}
    saved = [(holder, _contents(holder)) for holder in holders.values()]
    try:
        yield
    finally:
        for holder, contents in saved:
            _put_back(holder, contents)


def _holders(function: Any) -> list[Any]:
    """What a hook reaches through its closure, its arguments, its globals and its object."""
    named: list[Any] = []
    while isinstance(function, partial):
        named += [*function.args, *function.keywords.values()]
        function = function.func
    cells = []
    if inspect.ismethod(function):
        named.append(function.__self__)
    elif inspect.isfunction(function):
        cells = [cell for cell in function.__closure__ or () if _contents(cell)]
        named += [cell.cell_contents for cell in cells]
        named += function.__defaults__ or ()
        named += [function.__globals__.get(name) for name in function.__code__.co_names]
    else:
        named.append(function)
    named = [vars(each) if _is_users_object(each) else each for each in named]
    outer = [each for each in named if isinstance(each, list | dict | set)]
    inner = [each for holder in outer if isinstance(holder, dict) for each in holder.values()]
    return [*cells, *outer, *(each for each in inner if type(each) in (list, dict, set))]


def _is_users_object(thing: Any) -> bool:
    is_plain = not (inspect.ismodule(thing) or inspect.isclass(thing) or isinstance(thing, list | dict | set))
    return is_plain and hasattr(thing, "__dict__") and is_users(type(thing)) and type(thing).__module__ != "threading"


def _contents(holder: Any) -> Any:
    if isinstance(holder, CellType):
        with suppress(ValueError):  # the variable has no value yet
            return [holder.cell_contents]
        return []
    return list(holder.items() if isinstance(holder, dict) else holder)


def _put_back(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, CellType):
        [holder.cell_contents] = contents
    elif isinstance(holder, list):
        holder[:] = contents
    else:
        holder.clear()
        holder.update(dict(contents) if isinstance(holder, dict) else contents)
