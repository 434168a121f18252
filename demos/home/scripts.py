"""The training scripts that a visitor takes home. What they typed enters a script only through `repr`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packing.lab import IGNORE

from ..data.training import Training
from .commands import TOKENIZER

_START = """\
import packing
import torch
{imports}

name = {model!r}
model = {load}
tokenizer = AutoTokenizer.from_pretrained("./{tokenizer}")  # with the chat template that the app used
examples = packing.read_examples({reading})
features = packing.tokenize({tokenizing})
{leave_out}
# Use bf16 only where the hardware has it. A T4 would emulate it, slowly.
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
backend = torch.get_device_module(device)
bf16 = hasattr(backend, "is_bf16_supported") and backend.is_bf16_supported(including_emulation=False)
"""
_LEAVE_OUT = """\
features = [each for each in features if len(each["input_ids"]) <= {most}]  # the model's context
"""
_LEAVE_OUT_PAIRS = """\
both = zip(features[::2], features[1::2])  # a pair must fit the model's context
features = [side for pair in both if all(len(side["input_ids"]) <= {most} for side in pair) for side in pair]
"""
_END = """\
print(f"The model computed {packing.explain(model).totals.computed_tokens:,} tokens.")
"""
_CONFIG = """
config = {kind}Config(
    "out",
    per_device_train_batch_size={job.batch_size},
    gradient_accumulation_steps={job.accumulation},
    num_train_epochs=1,
    bf16=bf16,
    {own},
)
"""
_TRAIN = """
trainer = packing.autopack({arguments})  # the one line
trainer.train()
trainer.save_model()
"""
_PROMPT = """

def prompt_length(feature):
    return next(index for index, label in enumerate(feature["labels"]) if label != -100)
"""
_SFT = """{config}\
trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(features), processing_class=tokenizer)
"""
_DPO = """

def pair(chosen, rejected):
    start = min(prompt_length(chosen), prompt_length(rejected))
    ids = chosen["input_ids"]
    return {{"prompt_ids": ids[:start], "chosen_ids": ids[start:], "rejected_ids": rejected["input_ids"][start:]}}


class TokenisedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset  # it is tokenised already


pairs = Dataset.from_list(list(map(pair, features[::2], features[1::2])))
reference = {load}
{config}\
trainer = TokenisedDPOTrainer(model, reference, config, train_dataset=pairs, processing_class=tokenizer)
"""
_GRPO = """

def reward(completions, **_):
    return [-len(text) for text in completions]  # it rewards brevity; put your own measure here


texts = [tokenizer.decode(feature["input_ids"][: prompt_length(feature)]) for feature in features]
{config}\
trainer = GRPOTrainer(model, reward, config, Dataset.from_dict({{"prompt": texts}}), processing_class=tokenizer)
"""
_LOOP = """
model = model.to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
order = torch.randperm(len(features), generator=torch.Generator().manual_seed(42))
for step in order.split({job.batch_size} * {job.accumulation}):
    batches = [packing.collate(features[index] for index in part) for part in step.split({job.batch_size})]
    batches = [BatchFeature(batch).to(model.device) for batch in batches]
    targets = sum(int((batch["labels"] != -100).sum()) for batch in batches)
    with packing.step({arguments}):  # the one line
        for batch in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = model(**batch, num_items_in_batch=max(targets, 1)).loss
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("out")
tokenizer.save_pretrained("out")
"""


@dataclass(frozen=True)
class Weights:
    name: str  # a Hub id or a folder
    where: dict[str, str]  # any `revision` and `subfolder`
    is_adapter: bool

    def load(self, is_trained: bool) -> str:
        kind = "AutoPeftModelForCausalLM" if self.is_adapter else "AutoModelForCausalLM"
        options = self.where | ({"is_trainable": True} if self.is_adapter and is_trained else {})
        merged = ".merge_and_unload()" * (self.is_adapter and not is_trained)  # TRL takes no adapter as a reference
        return f"{kind}.from_pretrained({_call('name, dtype=torch.float32', options)}){merged}"


def script(training: Training, weights: Weights, file: str, reading: dict[str, Any]) -> str:
    trainer, job = training.trainer, training.job
    leave_out = _LEAVE_OUT_PAIRS if trainer == "dpo" else _LEAVE_OUT
    start = _START.format(
        imports=_imports(trainer, weights),
        model=weights.name,
        load=weights.load(is_trained=True),
        tokenizer=TOKENIZER,
        reading=_call(repr(file), reading),
        tokenizing=_call("examples, tokenizer", training.data.options),
        leave_out=leave_out.format(most=job.max_length) if job.max_length else "",
    )
    capacity = {"capacity": job.capacity}
    if trainer == "loop":
        return start + _LOOP.format(job=job, arguments=_call("model, batches", capacity)) + _END
    own = _for_grpo(training) if trainer == "grpo" else {"max_length": None}
    lines = ",\n    ".join(f"{name}={value!r}" for name, value in own.items())
    config = _CONFIG.format(kind=trainer.upper(), job=job, own=lines)
    body = {"sft": _SFT, "dpo": _PROMPT + _DPO, "grpo": _PROMPT + _GRPO}[trainer]
    body = body.format(config=config, load=weights.load(is_trained=False))
    return start + body + _TRAIN.format(arguments=_call("trainer", capacity)) + _END


def _imports(trainer: str, weights: Weights) -> str:
    names = (
        ["AutoModelForCausalLM"] * (not weights.is_adapter) + ["AutoTokenizer"] + ["BatchFeature"] * (trainer == "loop")
    )
    lines = ["from datasets import Dataset"] * (trainer != "loop")
    lines += ["from peft import AutoPeftModelForCausalLM"] * weights.is_adapter
    lines += [f"from transformers import {', '.join(names)}"]
    lines += [f"from trl import {trainer.upper()}Config, {trainer.upper()}Trainer"] * (trainer != "loop")
    return "\n".join(lines)


def _for_grpo(training: Training) -> dict[str, int]:
    """An answer may be as long as the file's longest, if that fits after the longest prompt."""
    data, job = training.data, training.job
    kept = data.lengths <= (job.max_length or np.inf)
    prompts = np.array([np.argmax(feature["labels"] != IGNORE) for feature in data.features])[kept]
    longest = min((data.lengths[kept] - prompts).max(), (training.context or np.inf) - prompts.max())
    return {"num_generations": job.generations, "max_completion_length": int(longest)}


def _call(first: str, options: dict[str, Any]) -> str:
    return ", ".join([first, *(f"{name}={value!r}" for name, value in options.items())])
