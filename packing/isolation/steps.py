"""What an `Entry` does with one call. It is plain data, so that the code which runs it needs no compiling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .context import Frame, NeedsWholeSegments


def _unchanged(output: Any) -> Any:
    return output


def _no_other_way(need: NeedsWholeSegments) -> "Step":
    raise need


@dataclass(frozen=True)
class Step:
    frame: Frame | None
    forward: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    finish: Callable[[Any], Any] = _unchanged  # the output, as the caller gets it
    instead: Callable[[NeedsWholeSegments], "Step"] = _no_other_way  # a slower step, if a layer rejects this one
