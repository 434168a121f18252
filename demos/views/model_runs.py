"""What the three parts of Leak share: fitting a row to a model, and reading the model's predictions."""

from dataclasses import replace
from typing import Any

import numpy as np

from packing.lab import Answer, Feature, Run, Segments

from ..checkpoints.checkpoint import Checkpoint
from ..data.rows import Row

_QUICK_ON_A_CPU = 128  # tokens, on one of the app's own small models


def gpu_seconds(checkpoint: Checkpoint, features: list[Feature], *_: Any) -> int:
    """Short rows, as in every lesson, cost the visitor no quota."""
    if checkpoint.is_copy:
        return 40  # most of it to load the weights
    return 15 if sum(len(feature["input_ids"]) for feature in features) > _QUICK_ON_A_CPU else 0


def shortened(row: Row, most_tokens: int) -> tuple[Row, list[str]]:
    """The row with its examples cut to a common length, if it is too long to run live; and a note that says so."""
    if row.segments.total <= most_tokens:
        return row, []
    features = row.features[: most_tokens // 4]
    lengths = row.segments.lengths[: len(features)]
    most = max(size for size in range(1, most_tokens + 1) if np.minimum(lengths, size).sum() <= most_tokens)
    cut: list[Feature] = [{name: values[:most] for name, values in feature.items()} for feature in features]
    which = "each example" if len(cut) == len(row.features) else f"the first {len(cut)} examples"
    note = f"To stay quick, this view runs {most_tokens} tokens at most: here up to {most} from the start of {which}."
    places = [place for own in row.segments.slices[: len(cut)] for place in range(own.start, own.stop)[:most]]
    return replace(row, features=cut, places=places), [note]


def most_telling(features: list[Feature], naive: Run, alone: Run) -> int:
    """The token after which the naive run is surest of another word than alone. A copied word counts fourfold."""
    ids = np.concatenate([feature["input_ids"] for feature in features])
    segments = Segments([len(feature["input_ids"]) for feature in features])
    guesses = naive.top_ids[:, 0]
    scores = np.nan_to_num(naive.top_probabilities[:, 0]) * (guesses != alone.top_ids[:, 0])
    for own in segments.slices:
        for token in range(own.start + 1, own.stop):
            only_in_earlier_examples = guesses[token] in ids[: own.start] and guesses[token] not in ids[own]
            if only_in_earlier_examples and guesses[token] not in alone.top_ids[token]:
                scores[token] *= 4
    return int(scores.argmax() if scores.any() else np.nan_to_num(naive.kl).argmax())


def run_to_dict(title: str, run: Run, row: Row) -> dict[str, Any]:
    """Part of a stored format: add fields freely, and never change or remove one."""
    top_words = np.array(row.data.table.words(run.top_ids.ravel().tolist()), object).reshape(run.top_ids.shape)
    return {
        "title": title,
        "answer": run.answer.value,
        "matches_alone": run.answer == Answer.SAME,
        "differs": run.comparison.differs.tolist(),
        "can_tell": run.can_tell,
        "gap": _rounded(run.gap),
        "kl": _rounded(run.kl),
        "losses": _rounded(run.losses),
        "top_tokens": top_words.tolist(),
        "top_probabilities": [_rounded(line) for line in run.top_probabilities],
    }


def lead_up_to(row: Row, token: int) -> str:
    """The last few words of the token's own example, up to and with it."""
    start = token - int(row.segments.position_ids[token])
    text = row.data.table.decode(row.ids[max(start, token - 11) : token + 1]).strip("\ufffd \n")
    return text or row.data.table.captions(row.ids)[token]  # such as the first part of a character


def quoted(row: Row, token_id: int) -> str:
    text = row.data.table.decode([token_id])
    if "\ufffd" in text:
        return "a part of a character"
    return f"“{text.strip()}”" if text.strip() else "a line break" if "\n" in text else "a space"


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in values.tolist()]
