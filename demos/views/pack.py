"""Pack: one row with its two masks, then its labels, a kernel's tiles, and the padded batch. Needs no weights."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import IGNORE, Batching, Segments, count

from ..checkpoints.checkpoint import chosen
from ..data.rows import Row, row_of
from ..figures import masks
from ..figures.dials import DEGREES, dial
from ..figures.rows import MOST_ROWS, packed_rows, padded_rows
from ..home.commands import command
from ..server.hosting import Hosting
from ..state.settings import ROW, Settings
from ..ui.markup import figure, join, key_numbers, lead, notes, origin, part, plot, side_by_side, tag
from ..ui.panels import Panel, Section, View
from . import pack_formulas as formulas
from . import tree
from .notes import next_step, on_examples, on_lone_example
from .reading import trained_text

_ROW_LENGTHS = (512, 2048, 8192, 32_768, 131_072)
_MOST_BARS = 2000
_MOST_TEXTS, _LONGEST_STRETCH = 4, 1500  # examples, and characters


def result(row: Row, job: Batching) -> dict[str, Any]:
    """A stored format: add fields freely, and never change or remove one."""
    lengths, plan = row.packed.lengths, row.packed.plan
    tokens = int(lengths.sum())
    return {
        "format": "packing-lab/pack",
        "version": 1,
        "read": row.data.description,
        "notes": [*row.data.notes, *filter(None, [row.packed.left_out])],
        "capacity": plan.capacity,
        "examples": len(lengths),
        "tokens": tokens,
        "distinct_tokens": row.packed.distinct_tokens,
        "rows": len(plan),
        "lower_bound": plan.lower_bound,
        "waste": {
            "padded_to_capacity": 1 - tokens / (len(lengths) * plan.capacity),
            "padded_to_longest": 1 - tokens / int(row.packed.padded_widths(job).sum()),
            "packed": 1 - plan.efficiency,
        },
        "row": row.to_dict() | {"leaking_pairs": row.segments.leaking_pairs},
    }


def whole_result(row: Row, job: Batching) -> dict[str, Any]:
    """`result` with every row of the plan, which is too large to send with each edit."""
    packed = row.packed
    plan = [
        {
            "examples": packed.numbers(each),
            "starts": packed.starts[each].tolist(),
            "lengths": packed.lengths[each].tolist(),
        }
        for each in packed.plan
    ]
    return result(row, job) | {"plan": plan}


def show(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    if settings.file:
        yield Panel(status=f"Reading {settings.file.name}")
    row = row_of(settings, hosting)
    past_the_end = [] if row.number == settings.row else [f"There is no row {settings.row}, so this is the last."]
    said = join([on_examples(row.data, row.packed, settings, hosting), notes(past_the_end), on_lone_example(row)])
    options = {"capacity": row.packed.plan.capacity, "strategy": settings.strategy, "overflow": settings.overflow}
    options |= {"share_prefixes": settings.share_prefixes, "seed": "none"}
    small_print = join(
        [
            next_step(command("pack", settings, row.data, hosting, **options)),
            origin(f"{row.data.description} Tokenised for {chosen(settings, hosting).name}; no model was run."),
            tag("div.downloads", tag("button.small", "Download pack.json", data_download=DOWNLOAD.name)),
        ]
    )
    if settings.share_prefixes:
        without_sharing = row_of(replace(settings, share_prefixes=False), hosting).packed.plan
        yield tree.panel(row, len(without_sharing), said, small_print)
        return
    data = result(row, settings.job)
    facts = _facts(row, data)
    figures: dict[str, Any] = {}
    drawings = [
        _masks(row, facts, figures),
        _trained(row),
        _labels(row, facts),
        _rope(row),
        _kernel(row, facts, figures),
        _batches(row, settings.job, facts),
    ]
    yield Panel(join([_lead(data, facts), said, *drawings, small_print]), figures, {"row": data["row"]}, facts)


def _download(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(files={"pack.json": json.dumps(whole_result(row_of(settings, hosting), settings.job))})


def _facts(row: Row, data: dict[str, Any]) -> dict[str, str]:
    segments = row.segments
    facts = {name: f"{data[name]:,}" for name in ("examples", "tokens", "rows", "lower_bound", "capacity")}
    facts |= {f"waste_{name}": f"{min(share, 0.99):.0%}" for name, share in data["waste"].items()}
    return facts | {
        "shortest": f"{row.packed.lengths.min():,}",
        "longest": f"{row.packed.lengths.max():,}",
        "fewer_rows": f"{data['examples'] / data['rows']:.1f}×",
        "gain_over_longest": f"{1 / (1 - data['waste']['padded_to_longest']):.1f}×",
        "row_examples": f"{len(segments):,}",
        "row_tokens": f"{segments.total:,}",
        "cu_seqlens": str(data["row"]["cu_seqlens"]),
        "leaking": f"{segments.leaking_pairs:,}",
        "leaking_share": f"{segments.leaking_pairs / (segments.leaking_pairs + segments.allowed_pairs):.0%}",
        "targets": f"{sum(label != IGNORE for label in data['row']['labels']):,}",
    }


def _lead(data: dict[str, Any], facts: dict[str, str]) -> Markup:
    if data["examples"] == 1:
        return lead("There is one example, so there is nothing to pack.")
    if data["rows"] == data["examples"]:
        return lead("No two examples share a row, so packing gains nothing here. Raise the capacity.")
    return lead(
        f"Packing turns {count(data['examples'], 'padded row')} into ",
        tag("b", count(data["rows"], "row")),
        f" of {facts['capacity']} tokens, with {facts['waste_packed']} of the room unused.",
    )


def _masks(row: Row, facts: dict[str, str], figures: dict[str, Any]) -> Markup:
    figures["causal"] = masks.mask(row.segments, row.examples, isolated=False, marks_leaks=False)
    figures["naive"] = masks.mask(row.segments, row.examples, isolated=False)
    figures["block"] = masks.mask(row.segments, row.examples, isolated=True)
    caption = "A filled cell lets the token of its line read the token of its column."
    if (stride := masks.stride(row.segments)) > 1:
        caption += f" One token in {stride} is drawn; the counts cover all."
    leaks = f"{facts['leaking']} leaking cells, {facts['leaking_share']} of those open"
    naive_title = join(["Naive mask: ", tag("span.leaks" if row.segments.leaking_pairs else "span", leaks)])
    return figure(
        "masks",
        f"Row {row.number:,} of {facts['rows']}: who can read whom",
        part("masks", caption),
        tag("div.tokens", data_tokens="row"),
        tag(
            "div",
            side_by_side(
                plot("causal", "The causal mask", "The usual mask", part="before-the-answer"),
                plot("naive", "The naive causal mask", naive_title, part="after-the-answer"),
                plot("block", "The block-diagonal mask", "Block-diagonal mask: no leaking cell", part="block"),
            ),
            data_part="masks",
        ),
        formulas.mask(row.segments),
    )


def _trained(row: Row) -> Markup:
    indices = list(dict.fromkeys(row.packed.examples[row.segment_indices].tolist()))[:_MOST_TEXTS]
    caption = "The first examples of this row, as your model's tokenizer and chat template write them."
    return figure("trained", "What is trained on", caption, trained_text(row.data, indices, _LONGEST_STRETCH))


def _labels(row: Row, facts: dict[str, str]) -> Markup:
    targets = f"{facts['targets']} of the {facts['row_tokens']} tokens are targets."
    labels = part("labels", f"Below that is its label; −100 means no loss. {targets}")
    caption = ["Under each token is its position id. ", labels]
    return figure(
        "tokens",
        "The row as the model gets it",
        join(caption),
        tag("div.tokens", data_tokens="labels"),
        tag("p.offsets", tag("code", "cu_seqlens = ", facts["cu_seqlens"], tabindex=0), data_part="offsets"),
        formulas.offsets(row.segments),
        formulas.positions(row.segments),
        formulas.labels(row.segments),
    )


def _rope(row: Row) -> Markup:
    own = row.segments.slices[min(1, len(row.segments) - 1)]
    distance = min(3, own.stop - own.start - 1)
    caption = (
        f"RoPE turns a token's query and key by an angle for each position, here {DEGREES}°. These are the first token "
        f"of example {row.examples[row.segments.segment_ids[own.start]]}, and the one {distance} after it. "
        "Their score depends only on the angle between the arrows."
    )
    starts = {"Positions reset": 0, "Positions that count on": own.start}
    dials = (tag("div.cell", tag("h4", title), dial(start + distance, start)) for title, start in starts.items())
    rope = formulas.rope(own.start, distance)
    return figure("rope", "Why RoPE sees only distances", caption, side_by_side(*dials), rope)


def _kernel(row: Row, facts: dict[str, str], figures: dict[str, Any]) -> Markup:
    segments = row.segments
    size = _tile_size(segments.total)
    computed = segments.tiles(size)
    causal = len(computed) * (len(computed) + 1) // 2
    mask_bytes = [2 * length * length for length in _ROW_LENGTHS]
    offset_bytes = [_repeated(segments, length).offsets.nbytes for length in _ROW_LENGTHS]
    figures["tiles"] = masks.tiles(segments, row.examples, size)
    figures["memory"] = masks.memory(_ROW_LENGTHS, mask_bytes, offset_bytes)
    at_32k = _ROW_LENGTHS.index(32_768)
    facts |= {
        "tiles_computed": f"{computed.sum():,}",
        "tiles_causal": f"{causal:,}",
        "tiles_skipped": f"{1 - computed.sum() / causal:.0%}",
        "mask_32k": f"{mask_bytes[at_32k] / 2**30:.0f} GB",
        "offsets_32k": f"{offset_bytes[at_32k]:,} bytes",
    }
    caption = [
        f"Attention is computed in tiles, here {size} × {size}. Given cu_seqlens, a kernel computes the blue ones and "
        "skips the grey ones. ",
        part("memory", "Memory is for a 16-bit mask, and for rows of examples like these."),
    ]
    tiles = f"{facts['tiles_computed']} of {causal:,} tiles computed, {facts['tiles_skipped']} skipped"
    memory = f"At 32,768 tokens: {facts['mask_32k']} against {facts['offsets_32k']}"
    return figure(
        "kernel",
        "No mask at all: what a variable-length kernel does",
        join(caption),
        side_by_side(
            plot("tiles", "Tiles computed and skipped", part("tile-count", tiles)),
            plot("memory", "Memory against the row's length", memory, part="memory"),
        ),
        formulas.cost(segments),
    )


def _tile_size(row_tokens: int) -> int:
    """A real kernel's 128 where that makes a readable picture, and else a power of two that does."""
    if 1024 <= row_tokens <= 8192:
        return 128
    return max(2, 1 << (row_tokens // 24).bit_length())


def _repeated(segments: Segments, tokens: int) -> Segments:
    """A row of about that many tokens, with examples of the same lengths."""
    examples = -(-tokens * len(segments) // segments.total)
    return Segments(np.resize(segments.lengths, examples))


def _batches(row: Row, job: Batching, facts: dict[str, str]) -> Markup:
    plan = row.packed.plan
    rows_on_a_page = max(1, min(MOST_ROWS, _MOST_BARS // len(row.features)))
    first = (row.number - 1) // rows_on_a_page * rows_on_a_page
    packed = plan[first : first + rows_on_a_page]
    padded = np.sort(np.concatenate(packed)[:MOST_ROWS])
    caption = [
        f"{count(len(row.packed.lengths), 'example')} of {facts['shortest']} to {facts['longest']} tokens, ",
        f"{facts['tokens']} in all, in rows of {facts['capacity']}. ",
        "Numbered bars are examples, and hatching is unused room.",
        part(
            "padded", part("longest", f" Grey is the padding to the longest of a shuffled batch of {job.batch_size}.")
        ),
        " Only some rows are drawn; the numbers cover all." if len(padded) < len(row.packed.lengths) else "",
        part("packed", tag("span.not-in-lessons", " Choose a packed row to open it.")),
    ]
    bound = "No plan has fewer." if len(plan) == plan.lower_bound else f"No plan has fewer than {plan.lower_bound:,}."
    longest = [part("longest", part("gain", facts[name])) for name in ("waste_padded_to_longest", "gain_over_longest")]
    gains = key_numbers((facts["fewer_rows"], "gain over capacity"), (longest[1], part("longest", "over the longest")))
    padded_side = tag(
        "div.cell",
        key_numbers(
            (part("waste", facts["waste_padded_to_capacity"]), "wasted, padded to capacity"),
            (longest[0], part("longest", f"padded to the longest of {job.batch_size}")),
        ),
        padded_rows(padded, row.packed, row.packed.padded_widths(job)),
        data_part="padded",
    )
    packed_side = tag(
        "div.cell",
        key_numbers((facts["waste_packed"], "wasted, packed"), (count(len(plan), "row"), part("bound", bound))),
        tag("div.only-in-lessons", gains, data_part="padded"),
        packed_rows(packed, first + 1, row.packed, row.number),
        tag("button.small", "Slide them in again", data_slide="", data_part="padded"),
        data_part="packed",
    )
    waste = formulas.waste(row.packed)
    return figure("rows", "Padded and packed", join(caption), waste, side_by_side(padded_side, packed_side))


_READS = (*ROW, "share_prefixes", "batch_size")
SECTION = Section("pack", show, _READS, at_once=8)
DOWNLOAD = Section("plan", _download, _READS)
VIEW = View("pack", "Pack", lambda _: SECTION.place(), (SECTION, DOWNLOAD), script="rows")
