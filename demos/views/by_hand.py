"""By hand: one attention head over two tiny examples, and then the same leak in each layer of the real model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from packing.lab import Feature, Head, Segments

from ..checkpoints import holding
from ..checkpoints.checkpoint import Checkpoint, chosen
from ..checkpoints.worker import model_work
from ..data.rows import row_of
from ..figures.divergence import shares_by_layer
from ..server.hosting import Hosting
from ..state.settings import ROW, Settings, setting
from ..ui.controls import Controls
from ..ui.formulas import Terms, formula, typeset
from ..ui.markup import figure, join, key_numbers, lead, notes, origin, part, plot, setter, side_by_side, tag
from ..ui.panels import Panel, Section, View
from .model_runs import gpu_seconds, shortened
from .notes import on_lone_example

WORDS = ("secret", "banana", "secret", "is")
SEGMENTS = Segments([2, 2])
LARGEST = 9
_QUERIES = (1, 0, 0, 1, 1, 0, 1, 2)
_KEYS = (1, 0, 0, 2, 1, 0, 1, 0)
_VALUES = (0, 1, 4, 0, 0, 1, 0, 2)
_MASKS = {"causal": "Causal, as in a naive row", "block": "Block-diagonal"}
_MOST_TOKENS = 256

Cell = dict[str, Any]  # as grid.js takes it
_ATTENTION = (
    r"\class{term-output}{O} = \class{term-weights}{\text{softmax} \Bigl( "
    r"\class{term-scores}{\frac{\class{term-q}{Q} \class{term-k}{K^\top}}{\sqrt{d}}} + \class{term-mask}{M} \Bigr)} "
    r"\, \class{term-v}{V}"
)
_IDENTITY = (
    r"\class{term-output}{o} = \class{term-kept}{(1 - \lambda)} \, \class{term-alone}{o_\text{alone}} + "
    r"\class{term-taken}{\lambda} \, \class{term-others}{o_\text{others}}"
)
_FOR_ONE_TOKEN = (
    r"\class{term-output}{($output)} = \class{term-kept}{$kept} \times \class{term-alone}{($alone)} + "
    r"\class{term-taken}{$taken} \times \class{term-others}{($others)}"
)


@dataclass(frozen=True)
class Options(Settings):
    head_mask: str = setting("causal", "Mask", choices=_MASKS)
    numbers: tuple[int, ...] = setting((*_QUERIES, *_KEYS, *_VALUES), "Q, K and V", in_link="fragment")


def show(settings: Options, _: Hosting) -> Iterator[Panel]:
    reset = setter("Bring back the first numbers", numbers=Options().numbers)
    if len(settings.numbers) != 3 * 2 * len(WORDS) or max(map(abs, settings.numbers)) > LARGEST:
        problem = f"Q, K and V take 24 whole numbers from −{LARGEST} to {LARGEST}."
        yield Panel(tag("p.problem", problem, reset, role="alert"), failed=True)
        return
    q, k, v = np.reshape(settings.numbers, (3, len(WORDS), 2))
    head = Head.attend(q, k, v, SEGMENTS, isolated=settings.choice("head_mask") == "block")
    grids = _grids(head, q, k, v)
    facts = {
        "score": _written(head.scores[-1, 1]),
        "weight": _written(head.weights[-1, 1]),
        "output": _written(head.output[-1, 0]),
        "alone": _written(head.alone[-1, 0]),
        "taken": _written(head.taken[-1]),
    }

    def place(name: str) -> Markup:
        return tag("div", tag("h4", grids[name]["title"]), tag("div.grid-holder", data_grid=name), data_part=name)

    drawing = figure(
        "head",
        "One attention head, by hand",
        "Change any number of Q, K or V; d is 2. Point at a cell to see its sum, or at a term to see its cells.",
        tag("div.maths", typeset(_ATTENTION), tabindex=0),
        tag("div.grids", *map(place, ("q", "k", "v", "scores", "mask", "weights", "output", "alone"))),
        tag("p.reach.working", aria_live="polite"),
        _identity(head),
        None if settings.numbers == Options().numbers else reset,
    )
    data = {"words": WORDS, "examples": SEGMENTS.segment_ids.tolist(), "largest": LARGEST, "grids": grids}
    yield Panel(
        join([_lead(head), drawing, origin("Worked out with NumPy. No model was run.")]), data=data, facts=facts
    )


def _lead(head: Head) -> Markup:
    if not head.taken.any():
        return lead(
            "Under this mask no attention crosses the boundary, and every output is ", tag("b", "as alone"), "."
        )
    taken = tag("b.leaks", f"{head.taken[-1]:.0%} of its attention")
    return lead(f"“{WORDS[-1]}” gives ", taken, " to the other example, and so takes in what that one holds.")


def _identity(head: Head) -> Markup:
    about = (
        f"With the numbers of “{WORDS[-1]}”. λ is the attention that the other example took, and “others” is the "
        "weighted mean of its values. This is exact only for the same Q, K and V, which a real model has only in its "
        "first layer."
    )
    vectors = {name: Terms(getattr(head, name)[-1].tolist(), ",") for name in ("output", "alone", "others")}
    return formula(
        "identity", about, _IDENTITY, _FOR_ONE_TOKEN, taken=head.taken[-1], kept=1 - head.taken[-1], **vectors
    )


def _written(value: float) -> str:
    return f"{value:z.2f}".replace("-", "−")


def _grids(head: Head, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, dict[str, Any]]:
    """Each cell has its text, the sum that made it, the cells that went into that sum, and its terms."""
    own_mask, everyone = SEGMENTS.mask(), range(len(WORDS))

    def given(name: str, matrix: np.ndarray, meaning: str) -> Callable[[int, int], Cell]:
        terms = [[name, "others"] if name == "v" and token < SEGMENTS.lengths[0] else [name] for token in everyone]
        return lambda i, j: {"text": str(matrix[i, j]), "says": meaning.format(WORDS[i]), "terms": terms[i]}

    def score(i: int, j: int) -> Cell:
        products = " + ".join(f"{a} × {b}".replace("-", "−") for a, b in zip(q[i], k[j], strict=True))
        says = f"The query of “{WORDS[i]}” times the key of “{WORDS[j]}”: ({products}) / √2"
        return number(head.scores[i, j], says, [*line("q", i, 2), *line("k", j, 2)], "scores")

    def mask(i: int, j: int) -> Cell:
        effect = "can read “{}”: its score stays" if head.mask[i, j] else "cannot read “{}”: its score becomes −∞"
        cell = {"text": "0" if head.mask[i, j] else "−∞", "says": f"“{WORDS[i]}” {effect.format(WORDS[j])}."}
        return cell | {"uses": [f"scores/{i}.{j}"], "terms": ["mask"], "state": state(i, j)}

    def weight(i: int, j: int) -> Cell:
        read = np.flatnonzero(head.mask[i])
        powers = [f"exp({_written(value)})" for value in head.scores[i]]
        says = f"{powers[j]} / ({' + '.join(powers[each] for each in read)})" if j in read else "exp(−∞)"
        uses = [*(f"scores/{i}.{each}" for each in read), *line("mask", i, len(WORDS))]
        share = {"leaking": ["taken"], "open": ["kept"]}.get(state(i, j), []) if i == everyone[-1] else []
        return number(head.weights[i, j], says, uses, "weights", *share) | {"state": state(i, j)}

    def output(name: str, is_read: np.ndarray) -> Callable[[int, int], Cell]:
        def cell(i: int, j: int) -> Cell:
            read = np.flatnonzero(is_read[i])
            weights = head.weights if name == "output" else head.weights_alone
            says = " + ".join(f"{_written(weights[i, each])} × {v[each, j]}".replace("-", "−") for each in read)
            uses = [f"v/{each}.{j}" for each in read] + [f"weights/{i}.{each}" for each in read if name == "output"]
            differs = name == "output" and _written(head.output[i, j]) != _written(head.alone[i, j])
            found = number(getattr(head, name)[i, j], f"Weights times values: {says}", uses, name)
            return found | {"state": "leaking" if differs else ""}

        return cell

    def state(i: int, j: int) -> str:
        return "" if not head.mask[i, j] else "open" if own_mask[i, j] else "leaking"

    def number(value: float, says: str, uses: list[str], *terms: str) -> Cell:
        return {"text": _written(value), "says": f"{says} = {_written(value)}", "uses": uses, "terms": terms}

    def line(name: str, i: int, width: int) -> list[str]:
        return [f"{name}/{i}.{j}" for j in range(width)]

    kinds = {
        "q": ("Q: queries", 2, given("q", q, "The query of “{}”: what it looks for.")),
        "k": ("K: keys", 2, given("k", k, "The key of “{}”: what it can be found by.")),
        "v": ("V: values", 2, given("v", v, "The value of “{}”: what it hands to those that read it.")),
        "scores": ("Scores", len(WORDS), score),
        "mask": ("M: the mask", len(WORDS), mask),
        "weights": ("Weights: the softmax", len(WORDS), weight),
        "output": ("O: the output", 2, output("output", head.mask)),
        "alone": ("The output alone", 2, output("alone", own_mask)),
    }
    return {
        name: {"title": title, "cells": [[cell(i, j) for j in range(width)] for i in everyone]}
        for name, (title, width, cell) in kinds.items()
    }


@model_work(gpu_seconds)
def _measure(checkpoint: Checkpoint, features: list[Feature], row_tokens: int) -> Iterator[tuple[Any, str]]:
    live = holding.for_comparing(checkpoint)
    live.require_runnable(features, row_tokens)
    yield live.leak_by_layer(features), live.made_on("eager")


def show_layers(settings: Settings, hosting: Hosting) -> Iterator[Panel]:
    yield Panel(status="Measuring λ in each layer of the real model")
    whole_row, checkpoint = row_of(settings, hosting), chosen(settings, hosting)
    row, said = shortened(whole_row, _MOST_TOKENS)
    if len(row.features) == 1:
        yield Panel(on_lone_example(row) or notes(["To see λ in the real model, put two examples in one row."]))
        return
    found, made_on = _measure.result(checkpoint, row.features, whole_row.segments.total, notes=said)
    facts = {"mean_taken": f"{found.taken.mean():.0%}", "mean_parked": f"{found.taken_by_first_token.mean():.0%}"}
    facts |= {"first_error": f"{found.error[0]:.0%}", "last_error": f"{found.error[-1]:.0%}"}
    numbers = {"mean_taken": "is λ, on average", "mean_parked": "is on the row's first token"}
    numbers |= {"first_error": "off after the first layer", "last_error": "off at the output"}
    caption = (
        "Your row, packed naively, with means over the heads and over the tokens of all examples but the first. Many "
        "heads park on a first token the attention that they have no use for. The rest of λ reads other words. Each "
        "layer starts from outputs that are already off, and adds a leak of its own."
    )
    taken = {"λ": found.taken, "of which on the first token": found.taken_by_first_token}
    figures = {"taken": shares_by_layer(taken, "attention"), "drift": shares_by_layer({"error": found.error}, "error")}
    drawing = figure(
        "layers",
        "λ in each layer of the real model",
        caption,
        key_numbers(*((part(name, facts[name]), title) for name, title in numbers.items())),
        side_by_side(
            plot("taken", "λ by layer", "The attention that other examples take"),
            plot("drift", "The error by layer", "How far a token's vector is from its run alone"),
        ),
    )
    yield Panel(join([drawing, notes(said), origin(f"{checkpoint.name} · {made_on}.")]), figures, facts=facts)


def _body(_: Hosting) -> Markup:
    return join(
        [
            tag("div.actions", Controls(Options).chips("head_mask"), data_for="head", data_part="switch"),
            HEAD.place(),
            LAYERS.place(),
        ]
    )


HEAD = Section("head", show, (), Options, at_once=8, pause_ms=30)
LAYERS = Section("layers", show_layers, ROW, at_once=4, needs_weights=True)
VIEW = View("by_hand", "By hand", _body, (HEAD, LAYERS), script="head")
