"""`autopack` in other people's programs, at their default settings. It needs `pip install '.[integrations]'`.

python -m benchmarks.integrations DATA

DATA is the folder of public datasets that docs/contributing.md describes. Each job takes `prepare`, which it applies
to its model, and returns that model and its result. The tests run the same jobs on tiny models.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import packing
from packing.cli.arguments import DEFAULT_TOKENIZER
from packing.cli.tables import table
from packing.core.collate import pad
from packing.models.random_models import small_llama

from .sharing import records

Prepare = Callable[[Any], Any]
Problems = list[dict[str, str]]  # each has a question and an answer
Result = tuple[Any, torch.Tensor]


def sentence_transformers_job(prepare: Prepare, checkpoint: str, problems: Problems) -> Result:
    """One epoch with the ranking loss. The result is how the weights moved."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(checkpoint)
    prepare(model)
    start = parameters_to_vector(model.parameters()).detach()
    options = st.SentenceTransformerTrainingArguments(
        tempfile.mkdtemp(), num_train_epochs=1, optim="sgd", learning_rate=0.01, save_strategy="no", disable_tqdm=True
    )
    data, loss = datasets.Dataset.from_list(problems), MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, options, data, loss=loss).train()
    return model, parameters_to_vector(model.parameters()).detach() - start


def harness_job(prepare: Prepare, model: Any, tokenizer: Any, problems: Problems) -> Result:
    """A three-shot task with two choices. The result is each choice's log-likelihood."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    shots, rest = problems[:3], problems[3:]
    task = {
        "task": "last_lines",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rest)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": "".join(f"Q: {shot['question']}\nA: {shot['answer']}\n\n" for shot in shots),
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": lambda problem: [problem["answer"].splitlines()[-1], "I do not know"],
        "doc_to_target": 0,
    }
    found = lm_eval.simple_evaluate(HFLM(prepare(model), tokenizer=tokenizer, batch_size=8), tasks=[task])
    samples = found["samples"]["last_lines"]
    return model, torch.tensor([[score for score, _ in sample["filtered_resps"]] for sample in samples])


def _batches_of_eight(features: Any) -> DataLoader:
    return DataLoader(features, 8, collate_fn=pad)


def lightning_job(prepare: Prepare, model: Any, features: list[Any]) -> Result:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.train()

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    start = parameters_to_vector(model.parameters()).detach()
    switches = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    quiet: dict[str, Any] = dict.fromkeys(switches, False)
    lightning.Trainer(max_epochs=1, devices=1, **quiet).fit(prepare(Module()), _batches_of_eight(features))
    return model, parameters_to_vector(model.parameters()).detach() - start


def accelerate_job(prepare: Prepare, model: Any, features: list[Any]) -> Result:
    import accelerate

    start, accelerator = parameters_to_vector(model.parameters()).detach(), accelerate.Accelerator()
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.01), _batches_of_eight(features)
    model, optimizer, loader = accelerator.prepare(prepare(model.train()), optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return model, parameters_to_vector(model.parameters()).detach().cpu() - start


def main() -> None:
    problems = records(Path(sys.argv[1], "sft/gsm8k_test.jsonl"), 256)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER)
    texts = [f"{problem['question']}\n{problem['answer']}" for problem in problems[:96]]
    features = [{"input_ids": [token % 2048 for token in ids]} for ids in tokenizer(texts)["input_ids"]]
    smollm = partial(transformers.AutoModelForCausalLM.from_pretrained, DEFAULT_TOKENIZER, dtype=torch.float32)
    jobs: dict[str, Callable[[Prepare], Result]] = {
        "sentence-transformers": lambda prepare: sentence_transformers_job(
            prepare, "sentence-transformers/all-MiniLM-L6-v2", problems
        ),
        "lm-evaluation-harness": lambda prepare: harness_job(prepare, smollm(), tokenizer, problems[:51]),
        "Lightning": lambda prepare: lightning_job(prepare, small_llama(), features),
        "Accelerate": lambda prepare: accelerate_job(prepare, small_llama(), features),
    }
    import lightning  # noqa: F401  # so that no arm pays for an import
    import lm_eval.evaluator  # noqa: F401
    import sentence_transformers  # noqa: F401

    rows = [["program", "slots", "computed", "speed of the whole job"]]
    for name, job in jobs.items():
        seconds = []
        for prepare in (lambda model: model, packing.autopack):
            start = time.perf_counter()
            model, _ = job(prepare)
            seconds.append(time.perf_counter() - start)
        totals = packing.explain(model).totals
        rows.append([name, f"{totals.slots:,}", f"{totals.computed_tokens:,}", f"{seconds[0] / seconds[1]:.2f}x"])
    print(table(rows))


if __name__ == "__main__":
    main()
