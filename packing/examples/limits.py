"""How large one example may be."""

from ..errors import PackingError

LARGEST_EXAMPLE = 16 << 20  # characters, or about four million tokens; a long agent trace has a tenth of that
MOST_LEVELS = 64  # of JSON


def oversized(place: str) -> PackingError:
    return PackingError(f"{place}: the example has over {LARGEST_EXAMPLE:,} characters. Split it, or remove it.")
