"""Pack: the padded batch beside the packed rows, and one row's tokens and masks. Needs no weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.errors import count
from packing.planning.waste import BATCH_SIZE, padded_slots
from packing.segments import IGNORE, Segments

from ..figures import masks
from ..figures.rows import MOST_ROWS, rows
from ..server.hosting import Hosting
from ..state.rows import Row, row_of
from ..state.settings import ROW, Settings
from ..ui.markup import figure, join, lead, notes, plot, side_by_side, tag, tiles
from ..ui.panels import Panel, Section

_ROW_LENGTHS = (512, 2048, 8192, 32_768, 131_072)
_MOST_BARS = 2000


def result(row: Row) -> dict[str, Any]:
    """A stored format: add fields freely, and never change or remove one."""
    lengths, plan = row.data.lengths, row.plan
    tokens = int(lengths.sum())
    waste = {
        "padded_to_capacity": 1 - tokens / (len(lengths) * plan.capacity),
        "padded_to_longest": 1 - tokens / padded_slots(lengths),
        "packed": 1 - plan.efficiency,
    }
    sizes = {"examples": len(lengths), "tokens": tokens, "rows": len(plan), "lower_bound": plan.lower_bound}
    about = {"format": "packing-lab/pack", "version": 1, "read": row.data.description, "notes": row.data.notes}
    chosen = row.to_dict() | {"leaking_pairs": row.segments.leaking_pairs}
    return {**about, "capacity": plan.capacity, **sizes, "waste": waste, "row": chosen}


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    row = row_of(settings, hosting)
    data, segments = result(row), row.segments
    facts = {name: f"{data[name]:,}" for name in ("examples", "tokens", "rows", "lower_bound", "capacity")}
    facts |= {f"waste_{name}": f"{min(share, 0.99):.0%}" for name, share in data["waste"].items()}
    facts |= {
        "fewer_rows": f"{data['examples'] / data['rows']:.1f}×",
        "gain_over_longest": f"{1 / (1 - data['waste']['padded_to_longest']):.1f}×",
        "row_tokens": f"{segments.total:,}",
        "cu_seqlens": str(data["row"]["cu_seqlens"]),
        "leaking": f"{segments.leaking_pairs:,}",
        "leaking_share": f"{segments.leaking_pairs / (segments.leaking_pairs + segments.allowed_pairs):.0%}",
        "targets": f"{sum(label != IGNORE for label in data['row']['labels']):,}",
    }
    past_the_end = [] if row.number == settings.row else [f"There is no row {settings.row}, so this is the last."]
    figures: dict[str, Any] = {}
    html = [
        _lead(data, facts),
        notes([*row.data.notes, *past_the_end]),
        _batches(row, facts, figures),
        figure(
            "tokens",
            f"Row {row.number:,} of {facts['rows']}, as the model gets it",
            "Each token with its position id and its label; −100 means no loss. "
            "Point at a token to see what it can attend to, and click it for the model's predictions.",
            tag("div.tokens", data_tokens="labels"),
            tag("p.offsets", tag("code", "cu_seqlens = ", facts["cu_seqlens"], tabindex=0)),
        ),
        _masks(row, facts, figures),
        _kernel(row, facts, figures),
        tag("p.origin", f"{row.data.description} Tokenised for {settings.chosen(hosting).name}; no model was run."),
    ]
    yield Panel(join(html), figures, data, facts)


def _lead(data: dict[str, Any], facts: dict[str, str]) -> Markup:
    if data["examples"] == 1:
        return lead("There is one example, so there is nothing to pack. Add another on a new line.")
    if data["rows"] == data["examples"]:
        return lead("No two examples share a row, so packing gains nothing here. Raise the capacity.")
    return lead(
        f"Packing turns {count(data['examples'], 'padded row')} into ",
        tag("b", count(data["rows"], "row")),
        f", and waste falls from {facts['waste_padded_to_capacity']} of the slots to ",
        tag("b", facts["waste_packed"]),
        ".",
    )


def _batches(row: Row, facts: dict[str, str], figures: dict[str, Any]) -> Markup:
    lengths, plan = row.data.lengths, row.plan
    lines = min(len(lengths), MOST_ROWS)
    page = max(1, min(MOST_ROWS, _MOST_BARS // len(row.features)))
    first = (row.number - 1) // page * page
    packed = plan[first : first + page]
    figures["padded"] = rows(list(np.arange(lines)[:, None]), 1, lengths, plan.capacity, lines)
    figures["packed"] = rows(packed, first + 1, lengths, plan.capacity, lines, row.number)
    least = (
        "No plan has fewer rows." if len(plan) == plan.lower_bound else f"No plan has fewer than {plan.lower_bound:,}."
    )
    part = (
        " Only some rows are drawn; the numbers cover all." if lines < len(lengths) or len(packed) < len(plan) else ""
    )
    return figure(
        "rows",
        "Padded and packed",
        f"Numbered bars are examples, and hatching is unused room. Click a packed row to open it.{part}",
        side_by_side(
            tag(
                "div.cell",
                tiles(
                    (facts["waste_padded_to_capacity"], "wasted, padded to capacity"),
                    (facts["waste_padded_to_longest"], f"to the longest of each {BATCH_SIZE}"),
                ),
                plot("padded", "One padded row for each example"),
            ),
            tag(
                "div.cell",
                tiles(
                    (facts["waste_packed"], "wasted, packed"),
                    (count(len(plan), "row"), least),
                ),
                plot("packed", "The packed rows"),
            ),
        ),
    )


def _masks(row: Row, facts: dict[str, str], figures: dict[str, Any]) -> Markup:
    figures["naive"] = masks.mask(row.segments, row.examples, isolated=False)
    figures["block"] = masks.mask(row.segments, row.examples, isolated=True)
    stride = masks.stride(row.segments)
    sampled = f" One token in {stride} is drawn; the counts cover all." if stride > 1 else ""
    leaks = tag(
        "span.leaks" if row.segments.leaking_pairs else "span",
        f"{facts['leaking']} leaking cells, {facts['leaking_share']} of those open",
    )
    return figure(
        "masks",
        "Who can read whom",
        f"A filled cell lets the token of its line read the token of its column.{sampled}",
        side_by_side(
            plot("naive", "The naive causal mask", join(["Naive mask: ", leaks])),
            plot("block", "The block-diagonal mask", "Block-diagonal mask: no leaking cell"),
        ),
    )


def _kernel(row: Row, facts: dict[str, str], figures: dict[str, Any]) -> Markup:
    segments = row.segments
    size = 128 if 1024 <= segments.total <= 8192 else max(2, 1 << (segments.total // 24).bit_length())
    computed = segments.tiles(size)
    causal = len(computed) * (len(computed) + 1) // 2
    longer = [Segments(np.resize(segments.lengths, -(-n * len(segments) // segments.total))) for n in _ROW_LENGTHS]
    mask_bytes, offset_bytes = [2 * n * n for n in _ROW_LENGTHS], [each.offsets.nbytes for each in longer]
    figures["tiles"] = masks.tiles(segments, row.examples, size)
    figures["memory"] = masks.memory(_ROW_LENGTHS, mask_bytes, offset_bytes)
    facts |= {"tiles_computed": f"{computed.sum():,}", "tiles_causal": f"{causal:,}"}
    facts |= {"tiles_skipped": f"{1 - computed.sum() / causal:.0%}"}
    facts |= {"mask_32k": f"{mask_bytes[3] / 2**30:.0f} GB", "offsets_32k": f"{offset_bytes[3]:,} bytes"}
    return figure(
        "kernel",
        "No mask at all: what a variable-length kernel does",
        f"Attention is computed in tiles, here {size} × {size}. Given cu_seqlens, a kernel does the dark ones and "
        "skips the grey ones. Memory is for a 16-bit mask, and for rows of examples like these.",
        side_by_side(
            plot("tiles", "Tiles computed and skipped", f"{facts['tiles_computed']} of {causal:,} tiles computed"),
            plot("memory", "Memory against the row's length", "Memory to describe the boundaries"),
        ),
    )


SECTION = Section("pack", "pack", show, ROW, at_once=8)
