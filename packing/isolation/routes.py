"""What an `Entry` does with one call. It is planned outside compiled code, and only `forward` is compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .context import Frame, NeedsWholeSegments


def _unchanged(output: Any) -> Any:
    return output


def _no_other_way(need: NeedsWholeSegments) -> "Route":
    raise need


@dataclass(frozen=True)
class Route:
    frame: Frame | None
    forward: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    finish: Callable[[Any], Any] = _unchanged  # the output, as the caller gets it
    instead: Callable[[NeedsWholeSegments], "Route"] = _no_other_way  # a slower route, if a layer rejects this one
