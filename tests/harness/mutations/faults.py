"""A fault is a mutation (what goes wrong) with a trigger (at which tokens). The two are drawn independently."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .setups import EOS, IGNORE, STYLES, VOCABULARY, Fault, Grid, positions_from

Trigger = Callable[[Grid], Tensor]  # true at the tokens that the fault touches


def draw_trigger(draw: random.Random) -> tuple[str, Trigger]:
    def between(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    place, rank, length, count = between(16, 1000), between(2, 256), between(16, 1000), between(2, 200)
    triggers: dict[str, Trigger] = {
        "everywhere": lambda grid: grid.owners >= 0,
        f"from index {place} of the row": lambda grid: (torch.arange(grid.ids.shape[1]) >= place).expand_as(grid.ids),
        f"from example {rank} of the batch": lambda grid: grid.owners >= rank,
        f"in examples of over {length} tokens": lambda grid: _lengths(grid) > length,
        f"in batches of over {count} examples": lambda grid: (grid.owners.max() >= count).expand_as(grid.ids),
        "in the last example": lambda grid: grid.owners == grid.owners.max(),
        "in rows after the first": lambda grid: (torch.arange(len(grid.ids)) > 0)[:, None].expand_as(grid.ids),
        "in examples of under 4 tokens": lambda grid: _lengths(grid) < 4,
        "in an example as long as another": lambda grid: _of_examples(grid, _has_equal_length),
        "in an example that repeats another": lambda grid: _of_examples(grid, _has_twin),
        "in an example with an EOS inside": lambda grid: _of_examples(grid, lambda own, _: EOS in own[:-1]),
        "in an example that holds token 0": lambda grid: _of_examples(grid, lambda own, _: 0 in own),
        "in an example with the highest id": lambda grid: _of_examples(grid, lambda own, _: VOCABULARY - 1 in own),
        "in an example with no final EOS": lambda grid: _of_examples(grid, lambda own, _: own[-1] != EOS),
    }
    name = draw.choice(["everywhere", *triggers])
    return name, lambda grid: triggers[name](grid) & (grid.owners >= 0)


def _lengths(grid: Grid) -> Tensor:
    return torch.bincount(grid.owners.flatten() + 1)[grid.owners + 1]


def _of_examples(grid: Grid, holds: Callable[[list[int], list[list[int]]], bool]) -> Tensor:
    examples = [grid.ids[grid.owners == owner].tolist() for owner in range(int(grid.owners.max()) + 1)]
    return torch.tensor([False, *(holds(own, examples) for own in examples)])[grid.owners + 1]


def _has_equal_length(own: list[int], examples: list[list[int]]) -> bool:
    return any(len(other) == len(own) for other in examples if other is not own)


def _has_twin(own: list[int], examples: list[list[int]]) -> bool:
    return examples.count(own) > 1


@dataclass(frozen=True)
class Mutation:
    family: str
    stage: str  # the method of `Fault` that it replaces
    change: Callable[..., Any]  # takes the touched tokens, and then that method's arguments
    styles: tuple[str, ...] = tuple(STYLES)

    def at(self, trigger: Trigger) -> Fault:
        fault = Fault()
        setattr(fault, self.stage, lambda grid, *values: self.change(trigger(grid), grid, *values))
        return fault


MUTATIONS: dict[str, Mutation] = {}


def mutation(family: str, stage: str, *styles: str) -> Callable[[Callable[..., Any]], None]:
    def register(change: Callable[..., Any]) -> None:
        MUTATIONS[change.__name__.replace("_", " ")] = Mutation(family, stage, change, styles or tuple(STYLES))

    return register


def _distances(grid: Grid) -> Tensor:
    """(query, key): how far back the key lies."""
    index = torch.arange(grid.ids.shape[1])
    return index[:, None] - index


def _next(tensor: Tensor, value: Any, steps: int = 1) -> Tensor:
    return functional.pad(tensor, (0, steps), value=value)[:, steps:]


@mutation("masks", "mask", "mask", "held")
def sees_all_before(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed | touched[:, :, None] & (_distances(grid) >= 0)


@mutation("masks", "mask", "mask", "held")
def sees_one_token_of_the_example_before(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed | touched[:, :, None] & (_distances(grid) == grid.positions[:, :, None] + 1)


@mutation("masks", "mask", "mask", "held")
def sees_the_first_token_of_the_row(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed | touched[:, :, None] & (torch.arange(grid.ids.shape[1]) == 0)


@mutation("masks", "mask", "mask", "held")
def sees_the_next_token(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed | touched[:, :, None] & (_distances(grid) == -1)


@mutation("masks", "mask", "mask", "held")
def misses_its_first_token(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed & ~(touched[:, :, None] & grid.starts[:, None, :] & (_distances(grid) > 0))


@mutation("masks", "mask", "mask", "held")
def misses_the_token_before(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed & ~(touched[:, :, None] & (_distances(grid) == 1))


def _restart(grid: Grid, starts: Tensor) -> None:
    starts[:, 0] = True
    grid.starts, grid.positions = starts, positions_from(starts)


@mutation("offsets", "grid")
def boundary_dropped(touched: Tensor, grid: Grid) -> None:
    _restart(grid, grid.starts & ~touched)


@mutation("offsets", "grid")
def boundary_one_late(touched: Tensor, grid: Grid) -> None:
    _restart(grid, grid.starts & ~touched | (grid.starts & touched).roll(1, 1))


@mutation("offsets", "grid")
def boundary_one_early(touched: Tensor, grid: Grid) -> None:
    _restart(grid, grid.starts & ~touched | _next(grid.starts & touched, False))


@mutation("offsets", "grid")
def boundary_inside_an_example(touched: Tensor, grid: Grid) -> None:
    _restart(grid, grid.starts | touched & (grid.positions == _lengths(grid) // 2))


@mutation("offsets", "grid")
def boundaries_from_eos(touched: Tensor, grid: Grid) -> None:
    _restart(grid, torch.where(touched, (grid.ids == EOS).roll(1, 1), grid.starts))


@mutation("positions", "grid", "mask", "positions")
def positions_run_on(touched: Tensor, grid: Grid) -> None:
    grid.positions = torch.where(touched, torch.arange(grid.ids.shape[1]), grid.positions)


@mutation("positions", "grid", "mask")
def positions_one_high(touched: Tensor, grid: Grid) -> None:
    grid.positions = grid.positions + touched


@mutation("positions", "grid", "mask", "positions")
def positions_halved(touched: Tensor, grid: Grid) -> None:
    grid.positions = torch.where(touched, grid.positions // 2, grid.positions)


@mutation("positions", "grid", "mask", "positions")
def last_position_repeats(touched: Tensor, grid: Grid) -> None:
    grid.positions = grid.positions - (touched & _next(grid.starts, True) & ~grid.starts).long()


@mutation("labels", "grid")
def first_token_is_a_target(touched: Tensor, grid: Grid) -> None:
    grid.labels = torch.where(touched & grid.starts, grid.ids, grid.labels)


@mutation("labels", "grid")
def prompt_is_a_target(touched: Tensor, grid: Grid) -> None:
    grid.labels = torch.where(touched & ~grid.starts, grid.ids, grid.labels)


@mutation("labels", "grid")
def eos_masked(touched: Tensor, grid: Grid) -> None:
    grid.labels = grid.labels.masked_fill(touched & (grid.ids == EOS), IGNORE)


@mutation("labels", "grid")
def second_token_masked(touched: Tensor, grid: Grid) -> None:
    grid.labels = grid.labels.masked_fill(touched & (grid.positions == 1), IGNORE)


@mutation("labels", "grid")
def labels_shifted(touched: Tensor, grid: Grid) -> None:
    grid.labels = torch.where(touched, _next(grid.labels, IGNORE), grid.labels)


def _targets(grid: Grid) -> Tensor:
    return _next(grid.labels, IGNORE) != IGNORE


@mutation("loss", "loss")
def tokens_weigh_double(touched: Tensor, grid: Grid, _: Tensor, losses: Tensor, loss: Tensor) -> Tensor:
    weights = 1.0 + touched
    return (losses * weights).sum() / (_targets(grid) * weights).sum()


@mutation("loss", "loss")
def tokens_left_out_of_the_sum(touched: Tensor, grid: Grid, _: Tensor, losses: Tensor, loss: Tensor) -> Tensor:
    return loss - (losses * (touched & (grid.owners > 0))).sum() / _targets(grid).sum()


@mutation("loss", "loss")
def mean_of_the_examples_means(touched: Tensor, grid: Grid, _: Tensor, losses: Tensor, loss: Tensor) -> Tensor:
    counts = torch.bincount(grid.owners.flatten() + 1, _targets(grid).flatten().float())
    means = losses / counts[grid.owners + 1].clamp(min=1)
    return means.sum() / (counts > 0).sum() if touched.any() else loss


@mutation("loss", "loss")
def looks_ahead_across_the_boundary(touched: Tensor, grid: Grid, logits: Tensor, _: Tensor, loss: Tensor) -> Tensor:
    crosses = _next(grid.owners, -1, 2) != grid.owners
    targets = _next(grid.labels.masked_fill(~touched, IGNORE), IGNORE, 2).masked_fill(~crosses, IGNORE)
    extra = functional.cross_entropy(logits.float().transpose(1, 2), targets, reduction="sum")
    return loss + extra / _targets(grid).sum()


@mutation("loss", "loss")
def divided_by_the_tokens(touched: Tensor, grid: Grid, _: Tensor, losses: Tensor, loss: Tensor) -> Tensor:
    return losses.sum() / (_targets(grid) | touched).sum()


@mutation("loss", "loss")
def last_target_lost(touched: Tensor, grid: Grid, _: Tensor, losses: Tensor, loss: Tensor) -> Tensor:
    kept = _targets(grid) & ~(touched & _next(grid.starts, True, 2) & (grid.positions > 1))
    return (losses * kept).sum() / kept.sum().clamp(min=1)


@mutation("loss", "loss")
def z_loss_over_padding(touched: Tensor, grid: Grid, logits: Tensor, _: Tensor, loss: Tensor) -> Tensor:
    on_padding = logits.float().logsumexp(-1).square() * (grid.owners < 0)
    return loss + 0.01 * on_padding.mean() * touched.any()


def _with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    return value.detach() + (stand_in - stand_in.detach())


@mutation("backward", "loss")
def gradient_flipped(touched: Tensor, grid: Grid, _: Tensor, losses: Tensor, loss: Tensor) -> Tensor:
    return _with_gradient_of(loss, loss - 2 * (losses * touched).sum() / _targets(grid).sum())


@mutation("backward", "hidden")
def gradient_stopped(touched: Tensor, _: Grid, hidden: Tensor) -> Tensor:
    return torch.where(touched[..., None], hidden.detach(), hidden)


@mutation("backward", "hidden")
def gradient_halved(touched: Tensor, _: Grid, hidden: Tensor) -> Tensor:
    return _with_gradient_of(hidden, torch.where(touched[..., None], hidden / 2, hidden))


@mutation("backward", "hidden")
def gradient_reaches_the_example_before(touched: Tensor, grid: Grid, hidden: Tensor) -> Tensor:
    return _with_gradient_of(hidden, hidden + hidden.roll(1, 1) * (touched & grid.starts)[..., None])


@mutation("backward", "recomputed_mask", "held")
def mask_missing_in_recomputation(touched: Tensor, grid: Grid, allowed: Tensor) -> Tensor:
    return allowed | touched[:, :, None] & (_distances(grid) >= 0)
