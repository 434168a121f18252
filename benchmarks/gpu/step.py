"""Training steps of the 1.2B Llama in several ways, and a profile of the sharing step.

A check passes if its arms ran and none is wrong. A target for speed is reported as met or missed, and fails nothing.
"""

from functools import partial
from typing import Any

import torch

import packing
from packing.batch import pad, to_device
from packing.measure.throughput import Race, made_up_features, race
from packing.models.state import twin
from packing.models.tiny import tiny_model

from ..llama import llama_1b
from .profiling import profile_step
from .running import Checks, Outcome, Skipped

_SAME_BATCH = ["isolate", "padded_to_longest", "autopack"]


class Work:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.model = llama_1b(device) if self.on_gpu else tiny_model("llama", num_hidden_layers=2)
        self.capacity, self.prefix = (8192, 1000) if self.on_gpu else (768, 100)
        self.rounds = 5 if self.on_gpu else 1

    def features(self, rows: int, prefix: int) -> list[Any]:
        return made_up_features(self.model, "gsm8k", self.capacity, rows, prefix)


def checks(device: torch.device) -> Checks:
    work = Work(device)
    yield "profile of the sharing step", partial(_profile, work)
    yield "a shared prefix", partial(_race, work, work.prefix, 8, ["autopack_same_memory", "padded_same_memory"], 2.5)
    yield "nothing shared", partial(_race, work, 0, 2, ["dense_mask", "limit"], 0.98)


def _race(work: Work, prefix: int, rows: int, more_arms: list[str], target: float) -> Outcome:
    arms = [*_SAME_BATCH, *more_arms]
    *_, result = race(work.model, work.features(rows, prefix), work.capacity, arms=arms, rounds=work.rounds)
    timings = {timing.arm: timing for timing in result.timings}
    if "out of memory" in (timings["isolate"].skipped, timings["autopack"].skipped):
        raise Skipped("this GPU has too little memory")
    broken = [t for t in result.timings if t.correct is False or t.skipped not in (None, "out of memory")]
    if broken:
        return False, f"{broken[0].arm}: {broken[0].skipped or 'not as the examples alone'}", result.to_dict()

    gains = _against_isolate(result)
    ways = {"autopack": "on the same batch", "autopack_same_memory": "on a full one"}
    said = [
        f"{gains[arm]['speed']:.2f}x {way} ({gains[arm]['memory']:.0%} memory)"
        for arm, way in ways.items()
        if arm in gains
    ]
    is_met = gains["autopack"]["speed"] >= target if work.on_gpu else None
    verdict = {True: "met", False: "MISSED", None: "for a GPU"}[is_met]
    figures = {"against_isolate": gains, "target": target, "target_met": is_met, **result.to_dict()}
    return True, f"over isolate: {', '.join(said)}; target {target}x {verdict}", figures


def _against_isolate(result: Race) -> dict[str, dict[str, Any]]:
    isolate, *others = (timing for timing in result.timings if not timing.skipped)
    return {
        timing.arm: {
            "speed": result.measured_gain(timing, over=isolate),
            "predicted": timing.real_share / isolate.real_share,
            "memory": (timing.peak_bytes or 0) / (isolate.peak_bytes or 1),
        }
        for timing in others
    }


def _profile(work: Work) -> Outcome:
    model = packing.autopack(twin(work.model)).train()
    figures = profile_step(model, to_device(pad(work.features(1, work.prefix)), model.device))
    how = packing.explain(model)
    figures |= {"real_tokens": how.real_tokens, "computed_tokens": how.computed_tokens, "kernels": how.kernels}
    times = [f"{name} {figures[f'{name}_ms']:.0f} ms" for name in ("step", "host", "device") if figures[f"{name}_ms"]]
    syncs = "" if figures["syncs"] is None else f", syncs {len(figures['syncs'])}"
    summary = f"{', '.join(times)}{syncs}, peak {figures['peak_bytes'] / 2**20:,.0f} MB, {' + '.join(how.kernels)}"
    return how.computed_tokens < how.real_tokens, summary, figures
