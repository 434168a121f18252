"""Walking the nested tuples, lists and dicts that modules take and return."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A copy of `tree`, in new containers, with `function(path, leaf)` for each leaf."""
    if isinstance(tree, Mapping):
        items = {key: map_leaves(function, value, (*path, key)) for key, value in tree.items()}
        return type(tree)(**items) if is_dataclass(tree) else items  # a ModelOutput is both
    if isinstance(tree, tuple | list):
        values = [map_leaves(function, value, (*path, index)) for index, value in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    return function(path, tree)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping | tuple | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def tensors(tree: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, Tensor)}
