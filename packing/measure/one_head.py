"""One attention head, with every step kept, and the identity that explains a leak.

A token's weights add up to 1. Let `taken`, which the app calls λ, be the part that goes to other examples. Then

    output = (1 - taken) * alone + taken * others

because the weights within its own example keep their proportions. That holds for the same Q, K and V. In a real model
only the first layer has those, since every later one starts from outputs that have already changed.

>>> ones = np.ones((2, 1))
>>> head = Head.attend(ones, ones, np.array([[4.0], [2.0]]), Segments([1, 1]), isolated=False)
>>> head.output.ravel(), head.alone.ravel(), head.taken
(array([4., 3.]), array([4., 2.]), array([0. , 0.5]))
"""

from dataclasses import dataclass

import numpy as np

from ..core.segments import Segments


@dataclass(frozen=True)
class Head:
    """T tokens, with D numbers each."""

    scores: np.ndarray  # (T, T), before the mask
    mask: np.ndarray  # (T, T)
    weights: np.ndarray  # (T, T)
    weights_alone: np.ndarray  # (T, T)
    output: np.ndarray  # (T, D)
    alone: np.ndarray  # (T, D): the output of each example by itself
    taken: np.ndarray  # (T,): the weight that goes to other examples
    others: np.ndarray  # (T, D): the weighted mean of the values that are read there, or 0 if none is

    @classmethod
    def attend(
        cls, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, segments: Segments, isolated: bool
    ) -> "Head":
        scores = queries @ keys.T / np.sqrt(queries.shape[1])
        mask, own = segments.mask(isolated=isolated), segments.mask()
        weights, weights_alone = _softmax(scores, mask), _softmax(scores, own)
        taken = (weights * ~own).sum(1)
        others = _softmax(scores, mask & ~own) @ values
        return cls(scores, mask, weights, weights_alone, weights @ values, weights_alone @ values, taken, others)


def _softmax(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Over the open cells of each line. A line with none gets zeros."""
    masked = np.where(mask, scores, -np.inf)
    powers = np.exp(masked - np.nan_to_num(masked.max(1, keepdims=True), neginf=0))
    return powers / np.maximum(powers.sum(1, keepdims=True), 1)  # the largest power is 1
