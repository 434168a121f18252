"""Whether a set-up is right, by brute force. It shares no code with the detector or with `packing.reference`.

Every logit, the loss and every gradient are compared in fp32 with the examples run alone on an untouched model.
"""

import random
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .setups import BOS, EOS, IGNORE, VOCABULARY, Fault, Options, SetUp, token_losses, untouched_model

RIGHT, WRONG = 1e-4, 1e-3  # relative errors; a set-up in between is neither, and is not used


@cache
def batches() -> list[list[dict[str, list[int]]]]:
    """Small to large. They reach every trigger, with other tokens and lengths than the detector's probes."""
    draw = random.Random(0)

    def example(length: int) -> dict[str, list[int]]:
        ids = [draw.randrange(3, VOCABULARY) for _ in range(length)]
        if length > 6 and draw.random() < 0.3:
            ids[length // 2 : length // 2 + 2] = [EOS, BOS]
        if draw.random() < 0.8:
            ids[-1] = EOS
        prompt = draw.choice([0, length // 2])
        return {"input_ids": ids, "labels": [IGNORE] * prompt + ids[prompt:]}

    few = [example(length) for length in (9, 22, 3, 14, 14, 8, 30, 2, 17, 10, 12, 25)]
    few[1]["input_ids"][14:16] = few[1]["labels"][14:16] = [0, VOCABULARY - 1]
    tiny = [example(length) for length in (2, 3, 3, 4, 5, 6)]
    many = [draw.choice(tiny) for _ in range(280)]
    return [few[:4], few, [*few[3:], *few[4:7]], [few[1], example(1040), few[3], few[0]], many]


def largest_error(options: Options, fault: Fault) -> float:
    """Over the batches, or of the first that is plainly wrong. Rounding is no fault, so the set-up runs in fp32."""
    set_up, largest = SetUp(replace(options, precision="fp32"), fault), 0.0
    for index, features in enumerate(batches()):
        batch = set_up.collate(features)
        output = set_up.forward(set_up.model, batch)
        output = {"loss": output[0], "logits": output[1]} if isinstance(output, tuple) else output
        owners = batch["grid"].owners
        logits = torch.cat([output["logits"][owners == owner] for owner in range(len(features))])
        found = (logits, output["loss"], _gradient(set_up.model, output["loss"]))
        wanted = _alone(options.architecture, options.lora, options.objective, options.reduction, index)
        for ours, theirs in zip(found, wanted, strict=True):
            error = (ours.detach() - theirs).abs().max() / theirs.abs().max()
            largest = max(largest, float(error.nan_to_num(1e9)))
        if largest > WRONG:
            break
    return largest


@cache
def _alone(architecture: str, lora: bool, objective: str, reduction: str, index: int) -> tuple[Tensor, Tensor, Tensor]:
    model = untouched_model(architecture, lora)
    logits, total, targets = [], torch.zeros(()), 0
    results: dict[int, tuple[Tensor, Tensor]] = {}  # an example that is repeated runs once
    for feature in batches()[index]:
        ids, labels = (torch.tensor([feature[name]]) for name in ("input_ids", "labels"))
        if id(feature) not in results:
            own = model(input_ids=ids, use_cache=False).logits
            results[id(feature)] = own[0].detach(), token_losses(objective, own, labels, torch.zeros_like(ids)).sum()
        logits.append(results[id(feature)][0])
        total = total + results[id(feature)][1]
        targets += int((labels[0, 1:] != IGNORE).sum())
    loss = total / targets if reduction == "mean" else total
    return torch.cat(logits), loss.detach(), _gradient(model, loss)


def _gradient(model: Any, loss: Tensor) -> Tensor:
    model.zero_grad()
    loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
