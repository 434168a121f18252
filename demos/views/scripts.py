"""The training scripts that a visitor takes home. What they typed enters a script only through `repr`."""

from typing import Any

from packing.measure.forecast import Job

_START = """\
import packing
import torch
{imports}

name = {model!r}
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
examples = packing.read_examples({reading})
features = packing.tokenize({tokenizing})

# Use bf16 only where the hardware has it. A T4 would emulate it, slowly.
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
backend = torch.get_device_module(device)
bf16 = hasattr(backend, "is_bf16_supported") and backend.is_bf16_supported(including_emulation=False)
"""
_IMPORTS = "from datasets import Dataset\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n"
_LOOP_IMPORTS = "from transformers import AutoModelForCausalLM, AutoTokenizer, BatchFeature"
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
reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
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
print(packing.explain(model).totals)
model.save_pretrained("out")
"""


def script(
    trainer: str, model: str, file: str, reading: dict[str, Any], tokenizing: dict[str, Any], job: Job, **own: Any
) -> str:
    """`own` are further options of the trainer's config."""
    kind, capacity = trainer.upper(), {"capacity": job.capacity} if job.capacity else {}
    imports = _LOOP_IMPORTS if trainer == "loop" else f"{_IMPORTS}from trl import {kind}Config, {kind}Trainer"
    start = _START.format(
        imports=imports,
        model=model,
        reading=_call(repr(file), reading),
        tokenizing=_call("examples, tokenizer", tokenizing),
    )
    if trainer == "loop":
        return start + _LOOP.format(job=job, arguments=_call("model, batches", capacity))
    config = _CONFIG.format(kind=kind, job=job, own=",\n    ".join(f"{name}={value!r}" for name, value in own.items()))
    body = {"sft": _SFT, "dpo": _PROMPT + _DPO, "grpo": _PROMPT + _GRPO}[trainer].format(config=config)
    return start + body + _TRAIN.format(arguments=_call("trainer", capacity))


def _call(first: str, options: dict[str, Any]) -> str:
    return ", ".join([first, *(f"{name}={value!r}" for name, value in options.items())])
