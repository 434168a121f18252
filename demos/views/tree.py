"""Pack with shared prefixes: the row as a tree, and the mask among its distinct tokens."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import count

from ..data.rows import Row
from ..figures import masks
from ..ui.markup import colour, figure, join, key_numbers, lead, part, plot, side_by_side, tag
from ..ui.panels import Panel
from .notes import listed

_MOST_BRANCHES = 48
_LONGEST_TEXT = 70  # characters


@dataclass
class _Branch:
    """A run of distinct tokens that the same examples pass through."""

    tokens: list[int]  # places in the row
    segments: list[int]
    children: list["_Branch"]


def panel(row: Row, rows_without_sharing: int, notes: Markup, small_print: Markup) -> Panel:
    plan, tree = row.packed.plan, row.tree
    gain = int(row.packed.lengths.sum()) / row.packed.distinct_tokens
    facts = {
        "gain": f"{gain:.1f}×",
        "rows": f"{len(plan):,}",
        "rows_without_sharing": f"{rows_without_sharing:,}",
        "row_tokens": f"{tree.total:,}",
        "row_distinct": f"{tree.distinct:,}",
        "row_examples": f"{len(tree):,}",
    }
    if row.packed.is_worth_sharing:
        rows = f"{count(len(plan), 'row')} in place of {rows_without_sharing:,}"
        headline = lead("With their prefixes shared, these examples take ", tag("b", rows), ".")
    else:
        headline = lead("These examples hardly begin alike, so sharing prefixes saves next to nothing.")
    caption = (
        f"Its {count(len(tree), 'example')} have {tree.total:,} tokens, of which {tree.distinct:,} are distinct, "
        "and only those count against the capacity. A token reads its own path to the root, and no other branch."
    )
    drawing = figure(
        "tree",
        f"Row {row.number:,} of {len(plan):,}, as a tree",
        caption,
        tag(
            "div.only-in-lessons", key_numbers((part("gain", facts["gain"]), "fewer tokens to compute, over all rows"))
        ),
        tag("div.tokens", data_tokens="row"),
        side_by_side(
            tag("div.cell", tag("h4", "The tree"), tag("div.tree", _drawn(row), tabindex=0)),
            plot("tree", "The mask among the distinct tokens", "Its mask: grey is shared"),
        ),
    )
    figures = {"tree": masks.tree_mask(tree, row.examples)}
    return Panel(join([headline, notes, drawing, small_print]), figures, {"row": _distinct_row(row)}, facts)


def _distinct_row(row: Row) -> dict[str, Any]:
    """The row as tokens.js takes it, with only its distinct tokens. `previous` leads from each towards its root."""
    whole, tree = row.to_dict(), row.tree
    kept = tree.distinct_tokens
    previous = np.where(tree.position_ids[kept] > 0, tree.sources[kept - 1], -1)
    by_token = {name: [whole[name][at] for at in kept] for name in ("captions", "position_ids", "seq_idx")}
    by_token |= {"previous": previous.tolist(), "is_shared": (np.bincount(tree.sources) > 1).tolist()}
    return by_token | {"examples": whole["examples"], "titles": whole["titles"]}


def _branches(row: Row) -> list[_Branch]:
    """The roots, with all that grows from them."""
    tree = row.tree
    users: dict[int, list[int]] = defaultdict(list)
    for source, segment in zip(tree.sources.tolist(), tree.segment_ids.tolist(), strict=True):
        users[source].append(segment)
    roots: list[_Branch] = []
    branch_of: dict[int, _Branch] = {}
    for distinct, place in enumerate(tree.distinct_tokens.tolist()):
        parent = branch_of[int(tree.sources[place - 1])] if tree.position_ids[place] else None
        if parent and len(parent.segments) == len(users[distinct]):
            branch_of[distinct] = parent
        else:
            branch_of[distinct] = _Branch([], users[distinct], [])
            (parent.children if parent else roots).append(branch_of[distinct])
        branch_of[distinct].tokens.append(place)
    return roots


def _drawn(row: Row) -> Markup:
    room = iter(range(_MOST_BRANCHES))

    def node(branch: _Branch) -> Markup:
        text = row.data.table.decode(row.ids[place] for place in branch.tokens).replace("\n", "↵")
        if len(text) > _LONGEST_TEXT:
            text = f"{text[: _LONGEST_TEXT // 2]} … {text[-_LONGEST_TEXT // 2 :]}"
        numbers = [row.examples[segment] for segment in branch.segments]
        tone = colour(numbers[0]) if len(numbers) == 1 else "var(--edge)"
        whose = row.titles[branch.segments[0]].lower() if len(numbers) == 1 else listed(numbers)
        about = tag("small", f"{count(len(branch.tokens), 'token')} of {whose}")
        return tag("li", tag("div", tag("bdi", text), about, style=f"--c: {tone}"), level(branch.children))

    def level(branches: list[_Branch]) -> Markup:
        drawn = [node(branch) for branch, _ in zip(branches, room, strict=False)]
        more = len(branches) - len(drawn)
        return tag("ul", *drawn, tag("li", f"and {more:,} more") if more else None) if branches else Markup()

    return level(_branches(row))
