"""Caches that hold visitors' data. "Forget my work" empties them all; other visitors only lose a little time."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_caches: list[Any] = []
_times_emptied = 0


def forgettable(size: int) -> Callable[[F], F]:
    """`lru_cache`, which also keeps nothing of a call that was under way when the caches were emptied."""

    def decorate(function: F) -> F:
        cached = lru_cache(size)(function)
        _caches.append(cached)

        @wraps(function)
        def call(*args: Any) -> Any:
            before = _times_emptied
            try:
                return cached(*args)
            finally:
                if _times_emptied != before:
                    cached.cache_clear()

        return cast(F, call)

    return decorate


def empty_caches() -> None:
    global _times_emptied
    _times_emptied += 1
    for cached in _caches:
        cached.cache_clear()
