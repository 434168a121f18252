"""Fine-tune a model on packed rows.

python examples/finetune.py assets/samples/chat.jsonl tuned
torchrun --nproc-per-node 2 examples/finetune.py data.jsonl tuned --capacity 4096
"""

from argparse import ArgumentParser

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import packing


def main() -> None:
    parser = ArgumentParser(description="Fine-tune a model on packed rows.")
    parser.add_argument("data", help="any file that packing.read_examples takes")
    parser.add_argument("output", help="a folder for the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--capacity", type=int, default=2048)
    parser.add_argument("--epochs", type=float, default=1)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    features = packing.tokenize(packing.read_examples(args.data), tokenizer)
    rows = packing.pack_dataset(Dataset.from_list(features), args.capacity)  # the same plan on every rank
    model = packing.isolate(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))

    backend = torch.get_device_module(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    options = TrainingArguments(
        args.output,
        per_device_train_batch_size=1,  # rows, not examples
        num_train_epochs=args.epochs,
        learning_rate=2e-5,
        bf16=hasattr(backend, "is_bf16_supported") and backend.is_bf16_supported(including_emulation=False),
        logging_steps=1,
        save_strategy="no",
    )
    trainer = Trainer(model, options, packing.collate, rows, processing_class=tokenizer)
    report = packing.check_trainer(trainer)
    if report.verdict != "exact":
        raise SystemExit(str(report))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
