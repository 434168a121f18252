"""`packing bench`."""

import json
from argparse import Namespace
from typing import Any

from ..core.display import text_table
from ..core.errors import PackingError, count, warn
from ..measure.arms import ARMS, JOB_ARMS, MAIN_ARMS, pace_of
from ..measure.forecast import Batching
from ..measure.throughput import Race, draw_for, fill_rows, made_up_features, race
from ..models.anatomy import context_length, ordinary_tokens
from ..models.devices import is_accelerator, pick_device, pick_dtype
from ..models.random_models import small_llama
from .arguments import DEFAULT_TOKENIZER, SMALL_LLAMA
from .inputs import examples_of, features_of, model_of, progress


def run(args: Namespace) -> int:
    device = pick_device(args.device)
    if args.checkpoint == SMALL_LLAMA:
        model = small_llama(device, pick_dtype(args.dtype, device))
        model.set_attn_implementation(args.attention or "sdpa")
    else:
        model = model_of(args, random_weights=args.random_weights or args.checkpoint.endswith(".json"))
    is_job = args.batch_size or args.accumulation
    job = Batching(args.batch_size or 1, args.accumulation or 1, args.capacity) if is_job else None
    context = context_length(model.config)
    capacity = (context or 1 << 20) if job else args.capacity or min(2048, context or 2048)
    if context and capacity > context:
        raise PackingError(f"The capacity is past the model's context of {context:,} tokens. Lower it.")
    if args.data:
        features, job = _from_data(model, args, capacity, job)
    else:
        examples = args.steps * job.accumulation * job.batch_size if job else None
        features = made_up_features(model, args.lengths, capacity, args.rows, args.prefix, args.group, examples)
    if job:
        capacity = max(len(feature["input_ids"]) for feature in features)
    for_rows = (
        [arm for arm in ARMS if arm != "whole_step"] if is_accelerator(device) else [*MAIN_ARMS, "autopack", "limit"]
    )
    options = {"arms": args.arms or (JOB_ARMS if job else for_rows), "rounds": args.rounds, "compiled": args.compile}
    with progress(desc="Timing", unit=" passes") as bar:
        for result in race(model, features, capacity, job=job, pace=pace_of(model), **options):
            bar.total = result.total
            bar.update(result.done - bar.n)
    print(json.dumps({"model": args.checkpoint, **result.to_dict()}, indent=1) if args.json else _text(result, args))
    if not any(timing.seconds for timing in result.timings):
        raise PackingError("No arm could run.")
    return 0


def _from_data(model: Any, args: Namespace, capacity: int, job: Batching | None) -> tuple[list[Any], Batching | None]:
    """A draw of the file's examples, with their tokens folded into the model's vocabulary, which keeps prefixes."""
    bare = args.checkpoint == SMALL_LLAMA or args.checkpoint.endswith(".json")
    tokenizer = args.tokenizer or (DEFAULT_TOKENIZER if bare else args.checkpoint)
    args.answers = args.answers or ("both" if job else None)  # a preference trainer runs both sides
    found = list(features_of(examples_of(args), args, tokenizer))
    fitting = [feature for feature in found if 1 < len(feature["input_ids"]) <= capacity]
    if not fitting:
        raise PackingError(f"No example fits a capacity of {capacity:,} tokens. Raise it.")
    if len(fitting) < len(found):
        warn(f"Left out {count(len(found) - len(fitting), 'example')} over {capacity:,} tokens or of one token.")
    if job:
        chosen, job = draw_for(job, fitting, args.steps)
    else:
        indices = fill_rows([len(feature["input_ids"]) for feature in fitting], capacity, args.rows)
        chosen = [fitting[index] for index in indices]
        if len(set(indices)) < len(indices):
            warn(
                "The file has too few examples to fill the rows, so some repeat, which flatters autopack. Lower --rows."
            )
    tokens = ordinary_tokens(model)
    return [{"input_ids": tokens.take(feature["input_ids"], mode="wrap")} for feature in chosen], job


def _text(result: Race, args: Namespace) -> str:
    rows = [["arm", "computed", "tokens/s", "range", "predicted", "measured", "memory", "correct", "kernel"]]
    for timing in (timing for timing in result.timings if not timing.skipped):
        rates = [f"{timing.rate:,.0f}", f"{min(timing.rates):,.0f}-{max(timing.rates):,.0f}"]
        gains = [f"{result.predicted_gain(timing):.2f}x", f"{result.measured_gain(timing):.2f}x"]
        correct = "-" if timing.error is None else {True: "yes", False: "NO", None: "cannot tell"}[timing.correct]
        memory = f"{(timing.peak_bytes or 0) / 2**20:,.0f} MB"
        rows.append(
            [timing.arm, f"{timing.computed or timing.slots:,}", *rates, *gains, memory, correct, timing.kernel]
        )
    job = result.job
    batching = f"steps of {job.batch_size} x {job.accumulation}" if job else f"rows of {result.capacity:,} tokens"
    lines = [
        f"{args.checkpoint} on {result.device}, {result.dtype}: {count(result.examples, 'example')} "
        f"in {batching}, {count(args.rounds, 'round')}.\n",
        text_table(rows),
        f"\nReal tokens a second, forward and backward. Gains are over {result.baseline.arm}.",
        f"Memory is the {result.memory}.",
    ]
    lines += [f"{t.arm} gains nothing, because {why}." for t in result.timings if (why := result.why_no_gain(t))]
    return "\n".join(lines + [f"{t.arm} did not run: {t.skipped}" for t in result.timings if t.skipped])
