"""Is the batch's loss the mean, or the sum, of what its examples get alone?"""

from collections.abc import Iterable
from itertools import cycle

import numpy as np
import torch

from ...errors import count
from ...models.anatomy import embeddings_of
from ..catalogue import finding
from ..causes.loss import crossing_loss
from ..report import Finding
from ..results import Result, noted
from ..running.trial import Trial, embedding_gradients
from .accounts import CrossEntropy, OwnLoss, Single, Sketches, cross_entropy_scale, loss_of

_MISREADINGS = ("double_shift", "no_shift", "prompt_mask_lost")
_STEP = 1e-3  # of the embeddings' size: small enough for the loss to follow its gradient, and far above fp32's rounding
_AUXILIARY = "The experts' auxiliary loss belongs to the whole batch, and was left out of the comparison."
_OWN = "The loss is not plain cross-entropy. It was compared with the same loss on each example alone."


class LossCheck:
    """The first batch with a target shows what kind of loss the set-up has. All later ones must have the same."""

    def __init__(self) -> None:
        self.account: CrossEntropy | OwnLoss | None = None

    def check(self, trial: Trial, logits_are_right: bool) -> tuple[Result, list[Sketches]]:
        """If the loss has the right value, this also gives the gradients that it may have."""
        notes = [_AUXILIARY] * trial.base.has_auxiliary_loss
        if trial.base.loss is None:
            return noted("The call returns no loss. Gradients were compared for one of ours."), []
        if not any(example.targets for example in trial.examples):
            return Result(""), []
        scale = cross_entropy_scale(trial, "wanted")
        is_open = not scale and not isinstance(self.account, OwnLoss)  # a loss of its own may equal one by chance
        if is_open and (misread := [code for code in _MISREADINGS if cross_entropy_scale(trial, code)]):
            return Result("loss", [finding(misread[0], self._evidence(trial))]), []
        if not scale and (not logits_are_right or cross_entropy_scale(trial, "given")):
            return Result(""), []  # it follows from a fault that is known

        self.account = self.account or (CrossEntropy(scale) if scale else OwnLoss())
        gradient = self.account.explain(trial)
        findings = [] if gradient else crossing_loss(trial) or [finding("loss_weighting", self._evidence(trial))]
        if isinstance(self.account, OwnLoss):
            notes.append(_OWN)
            findings = findings or _lost_targets(self.account.singles(trial).values())
        return Result("loss", findings, notes), [] if findings else gradient

    def _evidence(self, trial: Trial) -> str:
        losses = trial.base.token_losses.get("wanted")
        text = f"The loss is {float(trial.base.loss or 0):.5g}"
        if losses is not None:
            text += f"; the mean cross-entropy of the same logits is {losses.mean():.5g}"
        if isinstance(self.account, OwnLoss):
            own = np.array([sum(single.terms) for single in self.account.singles(trial).values()])
            text += f"; the examples' own losses run from {own.min():.5g} to {own.max():.5g}"
        return f"{text}."


def _lost_targets(singles: Iterable[Single]) -> list[Finding]:
    """A fault that the set-up also has on one example, which a comparison with itself cannot show."""
    for single in singles:
        trained = [slots for slots in single.trained if slots is not None]
        losses = single.trial.base.token_losses.get("wanted")
        if losses is not None and len(trained) == len(single.trained):
            slots = single.trial.targets.wanted[0][losses > 0]  # a target that is certain already has no gradient
            if lost := len(np.setdiff1d(slots, np.concatenate(trained))):
                return [finding("targets_lost", f"The loss does not reach {count(lost, 'target')} of an example.")]
    return []


def climbs(trial: Trial) -> bool:
    """Whether a step down the gradient raises both the loss and the targets' cross-entropy. No loss means to."""
    with embedding_gradients(trial.subject.model) as calls:
        trial.gradient(loss_of)
    if not calls:
        return False
    size, slope = (torch.stack([call[index].float().norm() for call in calls]).norm() for index in (1, 2))

    def rises(step: float) -> bool:
        """With a negative step, whether they fall."""
        changes = cycle([-step * size / slope.clamp(min=1e-30) * gradient for _, _, gradient in calls])
        with embeddings_of(trial.subject.model).register_forward_hook(lambda _, __, output: output + next(changes)):
            after = trial.observe(targets={"wanted": trial.targets.wanted})
        pairs = [(float(after.loss or 0), float(trial.base.loss or 0))]
        pairs += [(losses.sum(), trial.base.token_losses[name].sum()) for name, losses in after.token_losses.items()]
        return all((new - old) * step > 0 for new, old in pairs)

    return all(map(rises, (_STEP, -_STEP, _STEP / 8)))  # one step might only send a token to another expert
