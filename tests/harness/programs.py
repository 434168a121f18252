"""Small jobs in other people's programs, at their default settings."""

import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import torch
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

from packing.core.collate import pad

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
