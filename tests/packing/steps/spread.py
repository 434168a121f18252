"""Trainer on two CPU ranks, with and without `autopack(trainer)`. A script, for torchrun: FOLDER LAUNCHER.

Rank 0 gets examples with long common prefixes and rank 1 unrelated ones, so they plan different passes.
"""

import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers
import trl
from torch import distributed

import packing
from packing.models.random_models import tiny_model
from tests.packing.isolation.sharded import shard
from tests.packing.steps.runs import OPTIONS
from tests.packing.steps.test_step import loop, micro_batches, shuffled_groups
from tests.packing.steps.test_trl import PAIRS
from tests.support import error, make_features, padded

OF_EACH_RANK = shuffled_groups(groups=2, answers=5), make_features([7, 20, 5, 6, 12, 4, 9, 8, 15, 6])
FEATURES = [feature for pair in zip(*OF_EACH_RANK, strict=True) for feature in pair]
CASES = {
    "by default": ("llama", None, {}),
    "ample room": ("llama", 4096, {}),
    "little room, checkpointing": ("llama", 20, {"gradient_checkpointing": True}),
    "lora": ("llama", 50, {}),
    "TRL's SFT": ("untied", 50, {}),
    "TRL's DPO": ("llama", None, {}),
    "hybrid": ("lfm2", 100, {}),
}


def arguments(kind, **more):
    options = OPTIONS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 4}
    options |= {"max_grad_norm": 1.0, "train_sampling_strategy": "sequential", "ddp_backend": "gloo"}
    options["use_cpu"] = LAUNCHER == "ddp"  # with it, Accelerate ignores FSDP and DeepSpeed
    if LAUNCHER == "fsdp2":
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    if LAUNCHER.startswith("zero"):
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = {"stage": int(LAUNCHER[-1]), "stage3_param_persistence_threshold": 0}
        zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
        options["deepspeed"] = dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}
    return kind(FOLDER, bf16=False, **options | more)


def whole_weights(model):
    if LAUNCHER == "zero3":
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return torch.cat([weight.detach().flatten() for weight in model.parameters()])
    whole = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]
    return torch.cat([weight.detach().flatten() for weight in whole])


def trained(name, packs):
    architecture, capacity, more = CASES[name]
    configs = {"TRL's SFT": trl.SFTConfig, "TRL's DPO": trl.DPOConfig}
    options = arguments(configs.get(name, transformers.TrainingArguments), **more)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, Path(FOLDER, architecture))
    model = load()  # ZeRO-3 partitions it here
    if name == "lora":
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        )
    start = whole_weights(model)
    tokenizer = {"processing_class": transformers.ByT5Tokenizer()}
    if name == "TRL's SFT":
        trainer = trl.SFTTrainer(model, options, None, datasets.Dataset.from_list(FEATURES), **tokenizer)
    elif name == "TRL's DPO":
        trainer = trl.DPOTrainer(
            model, load(), options, train_dataset=datasets.Dataset.from_dict(PAIRS).repeat(4), **tokenizer
        )
    else:
        trainer = transformers.Trainer(model, options, padded, FEATURES)
    (packing.autopack(trainer, capacity=capacity) if packs else trainer).train()
    kind = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP"}.get(LAUNCHER, "DeepSpeedEngine")
    assert type(trainer.model_wrapped).__name__.startswith(kind) and trainer.accelerator.num_processes == 2
    return whole_weights(model) - start, trainer.state.log_history[-1]


def in_a_plain_loop():
    wrap = torch.nn.parallel.DistributedDataParallel
    if LAUNCHER == "fsdp2":
        wrap = lambda model: shard(model, distributed.device_mesh.init_device_mesh("cpu", (2,)))  # noqa: E731
    plain, model = (wrap(tiny_model("llama", num_hidden_layers=2, tie_word_embeddings=True)) for _ in range(2))
    batches = micro_batches(1, OF_EACH_RANK[distributed.get_rank()])
    for _ in range(2):
        loop(plain, batches)
        with packing.step(model, batches, 45):
            loop(model, batches)
    found, wanted = (
        [getattr(each.grad, "full_tensor", each.grad.clone)() for each in own.parameters()] for own in (model, plain)
    )
    totals = packing.explain(model).totals
    tokens = torch.tensor([totals.computed_tokens, totals.real_tokens])
    distributed.all_reduce(tokens)
    return max(map(error, found, wanted)), float(tokens[0] / tokens[1])


if __name__ == "__main__":
    FOLDER, LAUNCHER = sys.argv[1:3]
    warnings.simplefilter("error", packing.PackingWarning)
    os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu"}
    if LAUNCHER != "ddp":  # without a GPU, Accelerate would count one rank
        several = accelerate.DistributedType.MULTI_GPU if LAUNCHER == "fsdp2" else accelerate.DistributedType.MULTI_CPU
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", several)
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    if rank == 0:
        for name in ("llama", "untied"):
            sizes = {"num_hidden_layers": 2, "vocab_size": 384, "tie_word_embeddings": name == "llama"}
            tiny_model("llama", **sizes).save_pretrained(Path(FOLDER, name))
        tiny_model("lfm2").save_pretrained(Path(FOLDER, "lfm2"))
    distributed.barrier()
    results = {}
    for name in CASES:
        (wanted, _), (found, log) = trained(name, packs=False), trained(name, packs=True)
        results[name] = error(found, wanted), log["computed_tokens"] / log["real_tokens"]
        print(name, results[name], flush=True)
    if LAUNCHER in ("ddp", "fsdp2"):
        results["plain loop"] = in_a_plain_loop()
    Path(FOLDER, f"{rank}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()
