"""The second check: in the job's own precision and kernel, is the batch as near the fp32 truth as the alone run is?

The set-up's logic is settled in fp32. So this looks only for what a kernel does to most tokens or most gradients.
"""

import numpy as np
import torch

from ...reference import Answer, judge, token_errors
from ..catalogue import finding
from ..results import Result
from ..running.trial import Trial
from .gradients import ours
from .leaks import check_isolation


def check_precision(wide: Trial, narrow: Trial, with_gradients: bool) -> Result:
    """Two trials of one batch, whose run in fp32 was right."""
    difference = narrow.diff(measure=True)
    if not (leaks := check_isolation(narrow, difference, explains=True, with_mask=False)).passed:
        return Result("precision", leaks.findings, measured=leaks.measured)
    if difference:
        evidence = f"Logits differ from the alone run by up to {difference.gap:.3g}."
        return Result("precision", [finding("precision", evidence, difference.first_layer(), difference.tokens)])
    notes = ["In the job's own precision, rounding alone moves the logits so much that only a gross fault would show."]
    notes *= difference.cannot_tell
    if not with_gradients:
        return Result("precision", notes=notes)

    (loss, alone), truth = ours(narrow), ours(wide)[1](None)
    errors, noise = (
        np.median(token_errors(each, truth), keepdims=True) for each in (narrow.gradient(loss), alone(None))
    )
    noise = np.maximum(noise, torch.finfo(narrow.base.dtype).eps / 2)
    if judge(errors, noise).answer is Answer.DIFFERENT:
        evidence = f"A typical gradient lies {errors[0]:.2g} from its value in fp32, and {noise[0]:.2g} when alone."
        return Result("precision", [finding("precision", evidence)])
    return Result("precision", notes=notes)
