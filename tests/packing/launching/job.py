"""A user's training script, which knows nothing of this library: python job.py FOLDER STYLE."""

import os
import sys
import time
from pathlib import Path

import torch
import transformers
from torch.nn import functional

folder, style = Path(sys.argv[1]), set(sys.argv[2].split(","))
rank = os.environ.get("RANK", "0")
(folder / f"pid-{rank}").write_text(str(os.getpid()))
if "fails" in style:
    raise FileNotFoundError("no such data file")

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=128, initializer_range=0.2, use_cache=False, **sizes)
model = transformers.LlamaForCausalLM(config).train()
texts = [[*range(20, 50), *torch.randint(50, 120, (length,)).tolist(), 2] for length in range(3, 19)]
rows = [{"input_ids": ids, "labels": [-100] * 30 + ids[30:]} for ids in texts]


def collate(rows):
    if "joined" in style:
        return {
            name: torch.tensor([[value for row in rows for value in row[name]]]) for name in ("input_ids", "labels")
        }
    padded = lambda name, value: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, value)  # noqa: E731
    return {
        "input_ids": padded("input_ids", 0),
        "labels": padded("labels", -100),
        "attention_mask": (padded("input_ids", -1) >= 0).long(),
    }


def loss_of(batch):
    if "outside" not in style:
        return model(**batch).loss
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum")
    return losses / (batch["labels"].numel() if "slots" in style else (batch["labels"] != -100).sum())


if "loop" in style:
    if "fsdp" in style:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        torch.distributed.init_process_group("gloo")
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(rows[int(rank) :], 4, collate_fn=collate, num_workers=1):
        (loss_of(batch) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
elif "waits" in style:
    print("waiting", flush=True)
    time.sleep(100)
elif "idle" not in style:
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.1, "save_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    transformers.Trainer(model, transformers.TrainingArguments(folder / "out", **options), collate, rows).train()

print("the job has ended")
if "idle" not in style:
    torch.save(model.state_dict(), folder / f"weights-{rank}.pt")
sys.exit(7 if "exits" in style else 0)
