import json

import httpx
import peft
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from packing import PackingError
from packing.models.checkpoints import explained, load_model, load_tokenizer, parse_hub_url
from packing.models.random_models import tiny_model


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapter_loads_onto_its_base(folder, tmp_path):
    model = peft.get_peft_model(load_model(folder), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(load_model(tmp_path / "adapter")(ids).logits, model(ids).logits)


@pytest.mark.sample(every=3)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True, "target_modules": "all-linear"},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [128]},
    ],
    ids=str,
)
def test_an_adapter_with_an_added_token_brings_its_larger_vocabulary(tmp_path, options, tied):
    tiny_model("llama", tie_word_embeddings=tied).save_pretrained(tmp_path / "model")
    base = load_model(tmp_path / "model")
    base.resize_token_embeddings(129)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[5, 128, 7]])
    assert torch.equal(load_model(tmp_path / "adapter")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["k_proj"]},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "v_proj", "o_proj"]},
        {"target_modules": ["c_attn"]},
        {"r": 4},
        {"use_dora": True},
        {"layers_to_transform": [0]},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_an_adapter_whose_weights_do_not_match_its_config_is_refused(folder, tmp_path, changes):
    model = peft.get_peft_model(load_model(folder), peft.LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    edit_config(tmp_path / "adapter", "adapter_config.json", **changes)
    with pytest.raises(PackingError, match="do not match its adapter_config"):
        load_model(tmp_path / "adapter")


@pytest.mark.parametrize("ending", ["", "/", "/tree/main", "/blob/main/config.json", "?library=transformers", "#use"])
def test_a_pasted_url_names_its_model(ending):
    assert parse_hub_url(f"https://hf.co/distilbert/distilgpt2{ending}") == ("distilbert/distilgpt2", {})
    assert parse_hub_url(f"https://hf.co/distilgpt2{ending}") == ("distilgpt2", {})


def test_a_pasted_url_loads():
    url = "https://hf.co/distilbert/distilgpt2/tree/main"
    assert load_model(url).config.model_type == "gpt2"
    assert load_tokenizer(url).eos_token_id == 50256


@pytest.mark.parametrize("url", ["https://hf.co/datasets/owner/name", "https://hf.co/", "https://example.org/a/b"])
def test_a_url_that_is_no_models_page_is_refused(url):
    with pytest.raises(PackingError, match=r"not the page of a model|not on the Hub"):
        load_model(url)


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
        (lambda f: edit_config(f, model_type="new", auto_map={"AutoConfig": "own.Config"}), "trust_remote_code=True"),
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
