"""Probes: the batches that a job is tested on, besides its own.

They vary all that a bug can depend on: the examples' order, number, lengths and tokens. They are made from the job's
own rows, so that they have the columns and the prompts that it expects. Only without data are the rows made up.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from ..core.errors import count
from ..core.segments import IGNORE
from ..models import sharding
from ..models.anatomy import Vocabulary, config_of, context_length, context_of, vocabulary_size
from ..models.devices import free_memory, input_device, is_accelerator
from .rows import Case, DatasetRow

_SHORT_LENGTHS = (13, 19, 7, 11, 5)
_TINY_LENGTHS = (3, 2, 2, 4)
_ALIGNED_LENGTHS = (32, 32, 64, 17)  # boundaries on the edges of a kernel's blocks
_MEDIUM_LENGTHS = (53, 47)
_MANY = 270  # more examples than a byte can count

Tokens = list[int]


@dataclass
class Probes:
    required: list[Case]  # the batches that the job must take; it may refuse any other
    variations: list[Case] = field(default_factory=list)
    fillers: dict[str, list[DatasetRow]] = field(default_factory=dict)  # by name, rows to fill a long batch with
    neighbours: list[DatasetRow] = field(default_factory=list)  # short rows to put around a long one
    make_long: Callable[[int], DatasetRow] | None = None  # a row of so many tokens
    batch_size: int | None = None  # the most rows in a batch, if the job fixes that
    are_made_up: bool = False

    def filled(self, filler: str, tokens: int) -> Case | None:
        """As many of these rows as fit."""
        rows = self.fillers[filler]
        fitting = int(np.searchsorted(np.cumsum([row.tokens for row in rows]), tokens, side="right"))
        least = 2 if self.are_made_up else len(self.neighbours) + 1
        return Case(count(fitting, filler), rows[:fitting]) if fitting >= least else None

    def long(self, tokens: int, on_each_side: int = 1, exactly: bool = False) -> Case | None:
        """One long example between short ones. `tokens` are those of all, or with `exactly` those of the long one."""
        if self.make_long is None:
            return None
        others = list(islice(cycle(self.neighbours), min(2 * on_each_side, (self.batch_size or _MANY) - 1)))
        others = [row.resized(min(row.tokens, max(tokens // 8, 2))) if row.can_be_resized else row for row in others]
        while others and sum(row.tokens for row in others) > 3 * tokens // 4:
            others.pop()
        long = self.make_long(tokens if exactly else tokens - sum(row.tokens for row in others))
        name = f"your longest row, made {long.tokens:,} tokens long"
        if self.are_made_up:
            name = f"a probe of {long.tokens:,} tokens between short ones"
        return Case(name, [*others[: len(others) // 2], long, *others[len(others) // 2 :]])


def probes_from_rows(own: list[Case], rows: list[DatasetRow], vocabulary: Vocabulary, batch_size: int | None) -> Probes:
    """`rows` are those that the job could batch in other ways."""
    by_length = sorted((row for row in rows if row.examples), key=lambda row: row.tokens)
    if not by_length:
        return Probes(own)
    with_targets = [row for row in by_length if any(example.targets for example in row.examples)]
    short = (with_targets or by_length)[: min(3, batch_size or 3)]

    variations = [Case("your shortest rows", short)]
    if len(short) > 1:
        variations.append(Case("your shortest rows in another order", short[::-1]))
        variations.append(Case("a single row", short[:1]))
        variations.append(Case("a row that repeats", [short[0], *short[:-1]]))
    has_pad = any(vocabulary.pad in example.ids for row in by_length for example in row.examples)
    variations += _with_other_tokens(short, vocabulary, has_pad)

    fillers = {} if batch_size else {"repeated row": list(islice(cycle(short), _MANY))}
    make_long = by_length[-1].resized if by_length[-1].can_be_resized else None
    return Probes(own, variations, fillers, short, make_long, batch_size)


def _with_other_tokens(rows: list[DatasetRow], vocabulary: Vocabulary, has_pad: bool) -> list[Case]:
    """Only tokens of the answers change, as a collator may look for a template in the prompt."""
    examples = [example for row in rows for example in row.examples]
    pairs = [pair for example in examples for pair in zip(example.ids[1:], example.labels[1:], strict=True)]
    in_prompts = {token for token, label in pairs if label == IGNORE}
    uses = Counter(token for token, _ in pairs if token not in in_prompts and not vocabulary.is_special(token))
    tokens = [token for token, _ in uses.most_common()]
    if not tokens or any(row.spans is None for row in rows):
        return []
    others = dict(zip(tokens, cycle([*vocabulary.edges, *vocabulary.pool[: len(tokens)].tolist()])))
    name = "your rows with other tokens, the lowest and highest ids among them"
    cases = [Case(name, [row.renamed(others) for row in rows])]
    if vocabulary.pad is not None:
        padded = [row.renamed({tokens[0]: vocabulary.pad}) for row in rows]
        cases.append(Case("your rows with the id of padding inside", padded, affects_verdict=has_pad))
    return cases


def made_up_probes(vocabulary: Vocabulary) -> Probes:
    """Random examples that end in EOS. Each costs a run alone, so the cases reuse them wherever they can."""
    draw = partial(_draw, vocabulary)
    drawn = draw([*_SHORT_LENGTHS, *_TINY_LENGTHS])
    short, tiny = drawn[: len(_SHORT_LENGTHS)], drawn[len(_SHORT_LENGTHS) :]
    first, second, third, fourth, fifth = rows = _alternating(short)
    fork = _row([*short[1][:9], *short[4]], prompt=9)
    as_long_as_third = _row([*short[0][:6], short[2][-1]])
    aligned = _alternating(draw(_ALIGNED_LENGTHS))
    variations = [
        Case("the short probes in another order", [fourth, fifth, first, third, second]),
        Case("a single probe", [first]),
        Case("two probes of equal length", [third, as_long_as_third]),
        Case("probes that repeat, or begin alike", [third, third, _row(short[2]), second, fork, fifth]),
        *(_twice_over(case, third) for case in _with_special_tokens(short, rows, vocabulary)),
        Case("probes of 32, 64 and 17 tokens", [aligned[index] for index in (0, 1, 2, 1, 0, 3)]),
    ]

    tiny_rows = [*_alternating(tiny[:-1]), _row(_with_turn(tiny[-1]), prompt=2)]
    fillers = {
        "tiny probe": [tiny_rows[index] for index in np.random.default_rng(0).integers(len(tiny_rows), size=_MANY)],
        "medium probe": _alternating(draw(_MEDIUM_LENGTHS)) * _MANY,
    }

    def make_long(tokens: int) -> DatasetRow:
        [ids] = draw([max(tokens, 2)])
        return _row(_with_turn(ids), prompt=len(ids) // 3)

    return Probes([Case("five short probes", rows)], variations, fillers, [third, fourth], make_long, are_made_up=True)


def _with_special_tokens(short: list[Tokens], rows: list[DatasetRow], vocabulary: Vocabulary) -> list[Case]:
    """For bugs that go by a token's id."""
    first, second, third, fourth, fifth = short
    odd = [*vocabulary.edges, *([] if vocabulary.pad is None else [vocabulary.pad])]
    odd_inside = _row([*first[:2], *odd, *_with_turn(first[-5:])])
    odd_in_front = _row([*odd, *second[-4:]], prompt=len(odd))

    bos = [] if vocabulary.bos is None else [vocabulary.bos]
    turns = [*bos, *fifth, *bos, *third, third[-1], *vocabulary.ends[1:], *fifth[:2], fifth[-1]]
    answers = [label for ids in (third, fifth) for label in _row(ids, prompt=2).examples[0].labels]
    conversations = [_row([*bos, *first[2:]], prompt=3), _row(turns), DatasetRow.of([*third, *fifth], answers)]

    # They differ, because a token that reads a copy of itself may come out just as it does alone.
    one_token = [_row([token]) for token in first[:4]]
    unfinished = [_row(turns[:-1]), _row(second[:-1], prompt=len(second)), _row(fourth[:-1]), *one_token, rows[2]]
    return [
        Case(
            "probes with the lowest and highest token ids, and that of padding",
            [odd_inside, odd_in_front, rows[1], rows[4]],
        ),
        Case("probes with special tokens inside", conversations),
        Case("probes with no final EOS, with one token or with no target", unfinished),
    ]


def _draw(vocabulary: Vocabulary, lengths: Sequence[int]) -> list[Tokens]:
    """They share no token, if the vocabulary allows, so that any piece of one can be recognised."""
    total, pool = sum(lengths), vocabulary.pool
    tokens = np.random.default_rng(list(lengths)).choice(pool, total, replace=total > len(pool))
    parts = [part.tolist() for part in np.split(tokens, np.cumsum(lengths)[:-1])]
    return parts if vocabulary.eos is None else [[*ids[:-1], vocabulary.eos] for ids in parts]


def _twice_over(case: Case, odd_row: DatasetRow) -> Case:
    """So that each example has a neighbour on either side, also if a collator sorts them or deals them out to rows.

    A row of odd length makes the total odd, so a collator that pads to a multiple always has to pad.
    """
    return Case(case.name, [*case.rows, odd_row, *case.rows[1:], case.rows[0]])


def _row(ids: Tokens, prompt: int = 0) -> DatasetRow:
    return DatasetRow.of(ids, [IGNORE if index < prompt else token for index, token in enumerate(ids)])


def _alternating(examples: list[Tokens]) -> list[DatasetRow]:
    """Only without a prompt can a first token become a target."""
    return [_row(ids, 0 if index % 2 else len(ids) // 3) for index, ids in enumerate(examples)]


def _with_turn(ids: Tokens) -> Tokens:
    """With its last token, the EOS, also shortly before its end, and so as far along the row as can be."""
    return [*ids[:-3], ids[-1], *ids[-2:]] if len(ids) > 3 else ids


# How long the probes are: past the lengths at which a model changes its behaviour, if the machine can afford it.


SHORT_ROW = 236  # every job is expected to take a row of this many tokens
# The usual longest row: a little past a power of two, where bugs begin.
_ROW_ON_A_CPU, _ROW_ON_AN_ACCELERATOR = 1_100, 4_200
_FARTHEST_THRESHOLD = 8_500
_BACKWARD_OVERHEAD = 130  # tokens; what one backward pass costs a CPU, however short it is
_CPU_WORK = 1e11  # parameters times tokens that a CPU gets through in a few seconds
_ON_A_CPU = 8 << 30  # bytes that are taken to be free; there it is time that runs out first
_FIELDS = {
    "window": "sliding_window sliding_window_size window_size attention_window_size local_attention "
    "attention_chunk_size keep_window_size index_topk indexer_budget",
    "row": "floor_scale log_scaling_n_floor",
}


@dataclass(frozen=True, order=True)
class Threshold:
    length: int
    kind: str  # "window", "rope" or "row"
    name: str

    @property
    def probe_length(self) -> int:
        """Far enough past it for the effect to stand out of half-precision noise."""
        return self.length + min(max(self.length // 4, 16), 256)

    def __str__(self) -> str:
        return f"{self.name} = {self.length:,}"


@dataclass(frozen=True)
class Limits:
    """How large the probes may be. All but `backward_passes` count tokens."""

    row: int  # the longest probe row
    threshold: int  # the longest probe that is made to cross a threshold
    backward: int  # the largest batch whose gradients are compared
    backward_passes: float  # how many there is time for
    wanted: float  # the row that the user asked for, or else the model's context; infinite if it has none


def limits(model: Any, max_length: int | None, longest_row: int | None, jobs: int = 1) -> Limits:
    """`longest_row` is as in a `Job`. Several `jobs` share the time."""
    context = context_of(model) or float("inf")
    # A row past the end of a table of positions would trip an assertion on a GPU, and end the process.
    possible = min(longest_row or float("inf"), float("inf") if _is_rotary(config_of(model)) else context)
    if max_length:
        row = int(min(max_length, possible))
        return Limits(row, row, 2 * max(row, SHORT_ROW), float("inf"), row)
    device = input_device(model)
    by_memory = max(_tokens_in_memory(model, device), SHORT_ROW)
    if sharding.is_sharded(model.modules()):  # every rank must run the same cases
        by_memory = -sharding.largest_on_any_rank(-by_memory, model)
    on_cpu = not is_accelerator(device)
    by_time = _CPU_WORK / sum(p.numel() for p in model.parameters()) if on_cpu else float("inf")
    usual = _ROW_ON_A_CPU if on_cpu else _ROW_ON_AN_ACCELERATOR
    row = int(min(usual, max(by_time / jobs, SHORT_ROW), by_memory, possible, context))
    threshold = int(min(_FARTHEST_THRESHOLD, max(2 * by_time, 2 * SHORT_ROW), by_memory, possible))
    time_for_gradients = by_time / 6
    backward = int(min(time_for_gradients, by_memory, 3 * row if on_cpu else 2 * _FARTHEST_THRESHOLD))
    return Limits(row, threshold, backward, time_for_gradients / _BACKWARD_OVERHEAD, min(possible, context))


def _tokens_in_memory(model: Any, device: torch.device) -> int:
    """How many tokens a training step in fp32 could take in a third of the free memory."""
    text = config_of(model).get_text_config()
    free = free_memory(device) if is_accelerator(device) else _ON_A_CPU
    activations = 30 * getattr(text, "hidden_size", 1024) * getattr(text, "num_hidden_layers", 32)
    logits = 4 * vocabulary_size(model)  # with their log-probabilities, and the gradients of both
    return int(free // 3 // (4 * (logits + activations)))


def _is_rotary(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "rope_parameters", None))


def thresholds(config: Any) -> list[Threshold]:
    text = config.get_text_config()
    settings = text.to_dict()
    context = context_length(config) or float("inf")
    found = {
        Threshold(value, kind, name)
        for kind, names in _FIELDS.items()
        for name in names.split()
        if isinstance(value := settings.get(name), int) and 1 < value < context
    }
    rope = settings.get("rope_parameters") or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in [rope, *by_layer_type]:
        kind = str(parameters.get("rope_type"))
        if "dynamic" in kind:
            found.add(Threshold(text.max_position_embeddings, "rope", "dynamic RoPE's max_position_embeddings"))
        elif kind == "longrope":
            name = "original_max_position_embeddings"
            length = parameters.get(name) or settings.get(name) or text.max_position_embeddings
            found.add(Threshold(length, "rope", f"LongRoPE's {name}"))
    return sorted(found)
