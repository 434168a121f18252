import json

import httpx
import peft
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from packing import PackingError
from packing.models.checkpoints import explained, load_model, load_tokenizer
from packing.models.tiny import tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapter_loads_onto_its_base(folder, tmp_path):
    model = peft.get_peft_model(load_model(folder), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(load_model(tmp_path / "adapter")(ids).logits, model(ids).logits)


def test_a_config_cannot_choose_a_kernel_to_download(folder):
    edit_config(folder, attn_implementation="someone/kernel", _attn_implementation="someone/kernel")
    assert load_model(folder).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "truncated or damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "is missing"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:9000]), "truncated"),
        (lambda f: edit_config(f, num_hidden_layers=5), "lacks 9 of the weights"),
        (lambda f: edit_config(f, vocab_size=10**11), "too large"),
        (lambda f: transformers.BertConfig().save_pretrained(f), "not a causal language model"),
        (lambda f: transformers.T5Config().save_pretrained(f), "not a causal language model"),
        (lambda f: edit_config(f, model_type="new", auto_map={"AutoConfig": "own.Config"}), "--trust-remote-code"),
    ],
)
def test_a_bad_checkpoint_gets_its_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(PackingError, match=message):
        load_model(folder)


def test_a_missing_folder_or_tokenizer(folder):
    with pytest.raises(PackingError, match="does not exist"):
        load_model(folder / "nowhere")
    with pytest.raises(PackingError, match="tokenizer"):
        load_tokenizer(folder)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(GatedRepoError, "gated"), (RepositoryNotFoundError, "not found"), (LocalEntryNotFoundError, "be downloaded")],
)
def test_the_hubs_refusals(kind, message):
    response = httpx.Response(401, request=httpx.Request("GET", "http://localhost"))
    cause = kind("no") if kind is LocalEntryNotFoundError else kind("no", response=response)
    with pytest.raises(PackingError, match=message), explained("owner/name"):
        raise OSError("transformers wraps it") from cause
