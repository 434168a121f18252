"""The reference for correctness: each example run alone on the untouched model."""

import copy
import os
import subprocess
import sys

import torch
import transformers

import packing
from packing.core.batch import to_device


def make_features(lengths, vocabulary=100, seed=0):
    """Random examples that end in EOS (2). Every other one has a masked prompt."""
    generator = torch.Generator().manual_seed(seed)
    features = []
    for index, length in enumerate(lengths):
        ids = [*torch.randint(10, vocabulary, (length - 1,), generator=generator).tolist(), 2]
        prompt = length // 3 if index % 2 else 0
        features.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return features


def tiny_encoder(kind, architecture="bert", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, vocab_size=128, **sizes, **options)
    return kind.from_config(config).eval()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])
    model.zero_grad()
    return found


def run_alone(model, features, fresh=False):
    """Logits, token-mean loss and gradients. `fresh` copies the model for each example, to shed RoPE's state."""
    targets = sum(label != -100 for feature in features for label in feature["labels"][1:])
    logits, loss, gradient = [], 0, 0
    for feature in features:
        own = copy.deepcopy(model) if fresh else model
        ids, labels = (torch.tensor([feature[name]], device=model.device) for name in ("input_ids", "labels"))
        logits.append(own(input_ids=ids, use_cache=False).logits[0])
        part = torch.nn.functional.cross_entropy(logits[-1][:-1].float(), labels[0, 1:], reduction="sum") / targets
        loss, gradient = loss + part.detach(), gradient + gradients(own, part)
    return torch.cat(logits).detach(), loss, gradient


def run_packed(model, features):
    output = model(**to_device(packing.collate(features), model.device))
    return output.logits[0].detach(), output.loss.detach(), gradients(model, output.loss)


def padded(features, side="right", spare=0):
    """A padded batch with no position ids. `side` is "right", "left" or "both"."""
    width = max(len(feature["input_ids"]) for feature in features) + spare
    rows = {"input_ids": [], "labels": [], "attention_mask": []}
    for feature in features:
        room = width - len(feature["input_ids"])
        before = {"right": 0, "left": room, "both": room // 2}[side]
        for name, filler in (("input_ids", 0), ("labels", -100), ("attention_mask", 0)):
            values = feature.get(name, [1] * len(feature["input_ids"]))
            rows[name].append([filler] * before + list(values) + [filler] * (room - before))
    return {name: torch.tensor(values) for name, values in rows.items()}


def run_padded(model, features, side="right"):
    batch = to_device(padded(features, side), model.device)
    output = model(**batch)
    assert output.logits.shape[:2] == batch["input_ids"].shape and output.logits.isfinite().all()
    real_logits = output.logits[batch["attention_mask"].bool()]
    return real_logits.detach(), output.loss.detach(), gradients(model, output.loss)


def make_family(scale=1):
    """Nested prefixes, a repeat with other labels, a prefix of another, a stranger, and forks inside a window of 8."""
    first, second, third, stranger = (f["input_ids"] for f in make_features([n * scale for n in (19, 6, 3, 9)]))
    fork = first[: 11 * scale] + second
    examples = [first, fork, stranger, first[: 5 * scale], fork[: 14 * scale] + third, first]
    return [{"input_ids": ids, "labels": [-100] * index + ids[index:]} for index, ids in enumerate(examples)]


def distinct_tokens(features):
    return len({tuple(f["input_ids"][: end + 1]) for f in features for end in range(len(f["input_ids"]))})


def on_two_ranks(module, *arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, *launch, "-m", module, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment)
    assert done.returncode == 0, done.stderr[-4000:]


def error(found, wanted):
    found, wanted = found.detach().float(), wanted.detach().float()
    return float((found - wanted).abs().max() / wanted.abs().max())


def assert_exact(model, features, tolerance=1e-4, fresh=False, **options):
    """Isolate the model, and compare logits, loss and gradients with what it gave before, example by example."""
    wanted = run_alone(model, features, fresh)
    found = run_packed(packing.isolate(model, **options), features)
    errors = dict(zip(("logits", "loss", "gradients"), map(error, found, wanted), strict=True))
    assert all(value < tolerance for value in errors.values()), errors
