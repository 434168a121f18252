"""Random jobs, each a mix of what people do to a model. It uses only names that every release has."""

import copy
import functools
import random
import warnings
from dataclasses import dataclass

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import packing
from packing.models.random_models import tiny_config

DECODERS, ENCODERS = ["llama", "gpt2", "mistral", "mixtral", "lfm2", "bloom"], ["bert", "esm", "modernbert"]
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
ENCODER_OPTIONS = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "esm": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "token_dropout": True, "mask_token_id": 4}
    | {"position_embedding_type": "rotary"},
    "modernbert": {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2, "local_attention": 8},
}
VECTOR = torch.linspace(-1, 1, 64)


def scale_the_first_row(hidden):
    hidden[0] *= 2


def change_the_last_slot(hidden):
    hidden[:, -1] += VECTOR


HOOKS = {  # each gets the embeddings
    "none": None,
    "looks at the shape": lambda hidden: hidden.shape and None,
    "adds a vector": lambda hidden: hidden + VECTOR,
    "adds a vector for each row": lambda hidden: hidden + VECTOR * torch.arange(len(hidden))[:, None, None],
    "needs four rows": lambda hidden: hidden + VECTOR.expand(4, 1, 64),
    "scales the first row in place": scale_the_first_row,
    "changes the last slot in place": change_the_last_slot,
    "centres each row": lambda hidden: hidden - hidden.mean(1, keepdim=True),
}
WARNINGS_OF_ANOTHER_RESULT = (
    "could not be confirmed",
    "Some padding has labels",
    "no gradient of the loss passes through them",
    "Position ids are not supported",  # PEFT's prompt tuning drops them before the model sees the row
)
SAME_FOR_EACH_TOKEN = ("none", "looks at the shape", "adds a vector")


@dataclass(frozen=True)
class Job:
    seed: int
    architecture: str
    head: str
    side: str
    labels: str
    hook: str
    wrapper: str
    mode: str

    @classmethod
    def drawn(cls, seed):
        choose = random.Random(seed).choice
        architecture = choose(DECODERS + ENCODERS)
        is_decoder = architecture in DECODERS
        heads = ["CausalLM"] * 3 if is_decoder else ["MaskedLM"] * 2
        heads += ["SequenceClassification", "TokenClassification", ""] * (architecture != "lfm2")
        head = choose(heads)
        sides = ["left", "right", "both", *["packed"] * 2 * (head != "SequenceClassification")]
        labels = ["masked", "on padding", "one is invalid", *["shifted", "own ignore index"] * (head == "CausalLM")]
        wrappers = ["none", "lora", "second of two", "own checkpoints", "library's checkpoints"]
        wrappers += ["prompt tuning"] * (head == "CausalLM" and architecture != "bloom")
        modes = ["eval", "train", "no gradients", "gradients of hidden states", "torch.func", "rare token later"]
        hook = choose(["none"] * 4 + [*HOOKS])
        return cls(seed, architecture, head, choose(sides), choose(labels), hook, choose(wrappers), choose(modes))


@functools.cache
def base_models(architecture, head):
    """Untouched and autopacked."""
    if architecture in DECODERS:
        options = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
        config = tiny_config(architecture, num_hidden_layers=2, pad_token_id=0, **options)
    else:
        options = ENCODER_OPTIONS[architecture] | SIZES
        config = transformers.AutoConfig.for_model(architecture, num_attention_heads=2, **options)
    config.num_labels, config.initializer_range, config.classifier_dropout = 5, 0.2, 0.0
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model, packing.autopack(copy.deepcopy(model))


class SecondOfTwo(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.first, self.second = copy.deepcopy(model).requires_grad_(False), model

    def forward(self, **inputs):
        self.first(**inputs)
        return self.second(**inputs)


def through_the_layer(function, *args, **kwargs):
    """As LLaMA-Factory's checkpointing, which looks for the layer in the function that it is handed."""
    inner = function.func if isinstance(function, functools.partial) else function
    assert isinstance(function.args[0] if getattr(function, "args", None) else inner.__self__, torch.nn.Module)
    return checkpoint(function, *args, use_reentrant=False, **kwargs)


def prepared(job, model):
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    if hook := HOOKS[job.hook]:
        model.get_input_embeddings().register_forward_hook(lambda _, __, hidden: hook(hidden))
    if job.wrapper == "lora":
        names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        targets = list(names & {"q_proj", "c_attn", "query", "Wqkv", "query_key_value"})
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, fan_in_fan_out="c_attn" in targets)
        model = peft.get_peft_model(model, config)
    elif job.wrapper == "prompt tuning":
        model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    elif job.wrapper == "second of two":
        model = SecondOfTwo(model)
    elif job.wrapper == "library's checkpoints":
        model._set_gradient_checkpointing(True, through_the_layer)
    elif job.wrapper == "own checkpoints" and job.mode != "torch.func":
        model.config.use_cache = False  # a recomputed layer would write to the cache twice
        for layer in model.modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    return model.train(job.mode == "train")


def examples_of(job, rare_token):
    generator = torch.Generator().manual_seed(job.seed)
    lengths = torch.randint(3, 15, (4,), generator=generator).tolist()
    examples = [torch.randint(10, 128, (length,), generator=generator) for length in lengths]
    examples[2] = torch.cat([examples[0], examples[2]])
    if rare_token:
        examples[1][1:3] = 4
    return examples


def batch_of(job, examples, side):
    def joined(rows, filler):
        if side == "packed":
            return torch.cat(rows)[None]
        padded = pad_sequence(rows, True, filler, "left" if side == "left" else "right")
        return torch.nn.functional.pad(padded, (2, 0), value=filler) if side == "both" else padded

    batch = {"input_ids": joined(examples, 0)}
    if side == "packed":
        batch["position_ids"] = joined([torch.arange(len(ids)) for ids in examples], 0)
    else:
        batch["attention_mask"] = joined([torch.ones_like(ids) for ids in examples], 0)
    ignored = -7 if job.labels == "own ignore index" else -100
    classes = 128 if job.head.endswith("LM") else 5
    labels = joined([ids % classes for ids in examples], 0 if job.labels == "on padding" else ignored)
    if job.head == "SequenceClassification":
        labels = torch.stack([ids[0] % classes for ids in examples])
    if job.labels == "one is invalid":
        labels[labels == examples[0][0 if labels.ndim == 1 else 1] % classes] = -1
    if job.head:
        batch["labels"] = labels
    if job.labels == "shifted" and job.wrapper != "prompt tuning":
        batch["shift_labels"] = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=ignored)
    if job.labels == "own ignore index":
        batch["ignore_index"] = ignored
    return batch


def run(job, model, batch):
    """The real tokens' scores, the loss, and gradients."""
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    more = {"output_hidden_states": True} if job.mode == "gradients of hidden states" else {}

    def call(weights=None):
        output = model(**batch, **more) if weights is None else torch.func.functional_call(model, weights, (), batch)
        scores = output.logits if job.head else output.last_hidden_state
        scores = scores[:, -real.shape[1] :][real] if scores.ndim == 3 else scores
        return output.loss if job.head else (scores @ VECTOR).mean(), (scores, output.hidden_states if more else ())

    if job.mode == "torch.func":
        gradients, (loss, (scores, _)) = torch.func.grad_and_value(call, has_aux=True)(weights)
        return scores, loss[None], torch.cat([part.flatten() for part in gradients.values()])
    with torch.set_grad_enabled(job.mode != "no gradients"):
        loss, (scores, hidden_states) = call()
    if job.mode == "no gradients":
        return scores, loss[None], torch.ones(1)
    if more:
        return scores, loss[None], torch.autograd.grad(loss, hidden_states[1])[0][:, -real.shape[1] :][real]
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return scores, loss[None], torch.cat([part.flatten() for part in gradients])


def run_alone(job, model, examples):
    results = [run(job, model, batch_of(job, [ids], "right")) for ids in examples]
    counts = torch.tensor([len(ids) - (job.head == "CausalLM" and job.wrapper != "prompt tuning") for ids in examples])
    shares = counts / counts.sum() if job.head != "SequenceClassification" else torch.full((4,), 0.25)
    scores, losses, gradients = zip(*results, strict=True)
    gradients = [share * gradient for share, gradient in zip(shares, gradients, strict=True)]
    gradient = torch.cat(gradients) if job.mode == "gradients of hidden states" else sum(gradients)
    return torch.cat(scores), (torch.cat(losses) @ shares)[None], gradient


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


def agree(found, wanted):
    if isinstance(found, Exception) or isinstance(wanted, Exception):
        return type(found) is type(wanted)
    pairs = zip(found, wanted, strict=True)
    return all(a.shape == b.shape and (a - b).abs().max() <= 1e-3 * b.abs().max() for a, b in pairs)


def outcome(job):
    """One of "right", "refused" and "warned", or a description of the fault."""
    untouched, packed = (prepared(job, model) for model in base_models(job.architecture, job.head))
    examples = examples_of(job, rare_token=job.mode == "rare token later")
    batch = batch_of(job, examples, job.side)
    unpacked = attempt(run, job, untouched, batch)
    right = [] if job.side == "packed" else [unpacked]
    if job.hook in SAME_FOR_EACH_TOKEN or job.side == "packed":
        right.append(attempt(run_alone, job, untouched, examples))

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if job.mode == "rare token later":
            attempt(run, job, packed, batch_of(job, examples_of(job, rare_token=False), job.side))
        found = attempt(run, job, packed, batch)
    said = [str(warning.message) for warning in said]

    if isinstance(found, packing.PackingError):
        return "refused" if job.side == "packed" else f"a padded batch was refused: {found}"
    if any("A batch ran unpacked" in message for message in said) and job.mode != "rare token later":
        return "warned" if agree(found, unpacked) else f"it did not run unpacked: {said}"
    if any(agree(found, wanted) for wanted in right):
        return "right"
    if any(words in message for message in said for words in WARNINGS_OF_ANOTHER_RESULT):
        return "warned"
    return f"it raised {found!r}" if isinstance(found, Exception) else f"its result is wrong; warnings: {said}"
