"""One model for all views, of which as much is used as can be."""

import json
import os
import shutil

import datasets
import httpx
import peft
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

import packing
from demos.checkpoints import admitting, tokenizing
from demos.server.confining import Limits
from demos.state.samples import samples
from packing.cli import main
from packing.lab import TokenTable
from packing.models.checkpoints import load_model
from packing.models.random_models import tiny_model
from tests.demos.support import LOCAL, PUBLIC, problem, shown, uploaded, words
from tests.packing.models.test_random_models import LLAMA_70B

pytestmark = pytest.mark.xdist_group("your model")
CHATS = {"text": samples()["chat"].text, "capacity": 128}
TEMPLATE = "{% for m in messages %}### {{ m.role | upper }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}### ASSISTANT\n{% endif %}"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.fixture(scope="module")
def other_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture
def large(tmp_path, other_tokenizer):
    """The folder of a 70B model, whose weights must never be read."""
    other_tokenizer.save_pretrained(folder := tmp_path / "large")
    transformers.LlamaConfig(**LLAMA_70B).save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"never read")
    return folder


def rows_of(hosting, **settings):
    return [row["lengths"] for row in json.loads(shown("plan", hosting, **settings)["files"]["pack.json"])["plan"]]


def test_a_folder_and_its_uploaded_tokenizer_give_the_rows_of_the_command(large, tmp_path):
    (tmp_path / "chats.jsonl").write_text(CHATS["text"])
    options = ["--tokenizer", str(large), "--capacity=128", "--seed=none", "-o", str(tmp_path / "rows")]
    assert main(["pack", str(tmp_path / "chats.jsonl"), *options]) == 0
    wanted, files = list(datasets.load_from_disk(tmp_path / "rows")["seq_lengths"]), uploaded(large, *TOKENIZER_FILES)
    assert rows_of(LOCAL, model=f'"{large}"', **CHATS) == rows_of(PUBLIC, **files, **CHATS) == wanted
    assert wanted != rows_of(LOCAL, **CHATS)
    assert "### ASSISTANT\n</span><mark>" in shown("pack", PUBLIC, **files, **CHATS)["html"]


@pytest.mark.parametrize("hosting", [LOCAL, PUBLIC], ids=["folder", "uploads"])
def test_a_model_that_is_too_large_gets_a_stand_in_that_the_page_names(large, hosting):
    model = uploaded(large) if hosting.public else {"model": str(large)}
    said = words(shown("model", hosting, **model))
    assert "✓ Tokenizer" in said and "✓ Config llama, with 70.6B" in said and "✕ Weights" in said
    report = shown("detector", hosting, **model, recipes=["naive", "isolate"])
    assert (report["facts"]["naive_verdict"], report["facts"]["isolate_verdict"]) == ("leaks", "exact")
    assert "shrunk, random model" in words(report) and "shrunk" in report["files"]["report.html"]
    edited = shown("editor", hosting, **model, flips="16.4")
    assert edited["facts"]["verdict"] == "leaks" and "SmolLM2-135M-Instruct stands in here" in words(edited)


def test_the_script_never_pairs_an_uploaded_tokenizer_with_another_models_weights(large):
    files = uploaded(large, *TOKENIZER_FILES)
    assert all(
        "is not that of" in problem(view, **files, model="distilbert/distilgpt2") for view in ("model", "archive")
    )
    assert "1,051 GB" in words(shown("home", model=str(large / "config.json")))
    assert f"name = '{large}'" in words(shown("home", **files, model=str(large)))


def test_the_owner_too_is_told_which_files_of_a_gated_model_to_upload(monkeypatch):
    def gated(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1"))
        raise OSError from GatedRepoError("gated", response=response)

    monkeypatch.setattr(transformers.utils, "cached_file", gated)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", gated)
    assert "Download tokenizer.json, tokenizer_config.json, config.json" in problem("pack", model="someone/gated")


def test_no_weights_are_fetched_for_a_hub_models_tokenizer_and_config(large, monkeypatch):
    fetched = []

    def fetch(name, folder):
        fetched.append(name)
        shutil.copy(large / name, folder)

    sizes = {file.name: file.stat().st_size for file in large.iterdir()}
    monkeypatch.setattr(admitting, "_on_hub", lambda _: admitting.Files(sizes, fetch))
    assert "✓ Config" in words(shown("model", PUBLIC, model="someone/large"))
    for section in ("pack", "stats", "home", "archive"):
        assert not shown(section, PUBLIC, model="someone/large", **CHATS)["failed"]
    assert "tokenizer.json" in fetched and "model.safetensors" not in fetched


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "took over 3 s"),
        ("{{ 'ab' * 3000000000 }}", "emory"),
        ("{{ 'ab ' * 400000 }}", "makes over"),
    ],
    ids=["time", "memory", "output"],
)
def test_a_strangers_template_is_stopped_at_each_limit_and_the_next_one_runs(large, monkeypatch, start, message):
    monkeypatch.setattr(tokenizing, "_LIMITS", Limits(seconds=3 if "3 s" in message else 120))
    (large / "chat_template.jinja").write_text(start + TEMPLATE)
    one_chat = {"text": CHATS["text"].splitlines()[0], "capacity": 128}
    assert message in problem("pack", PUBLIC, **uploaded(large, *TOKENIZER_FILES), **one_chat)
    monkeypatch.undo()
    (large / "chat_template.jinja").write_text(TEMPLATE)
    assert rows_of(PUBLIC, **uploaded(large, *TOKENIZER_FILES), **one_chat)


@pytest.fixture
def adapter(tmp_path, tokenizer):
    tiny_model("llama", vocab_size=50304).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    lora = peft.get_peft_model(load_model(tmp_path / "base"), peft.LoraConfig(task_type="CAUSAL_LM"))
    lora.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapter_brings_its_own_tokenizer_and_template(adapter, large, other_tokenizer):
    assert rows_of(LOCAL, **uploaded(adapter), **CHATS) == rows_of(LOCAL, **CHATS)
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    assert all(
        "### USER" in shown("pack", **given, **CHATS)["html"] for given in (uploaded(adapter), {"model": str(adapter)})
    )
    other_tokenizer.save_pretrained(adapter)
    assert rows_of(LOCAL, **uploaded(adapter), **CHATS) == rows_of(LOCAL, model=str(large), **CHATS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f.parent / "base"), "base_model_name_or_path in its adapter_config.json"),
        (lambda f: (f / "adapter_config.json").unlink(), "without its adapter_config.json"),
        (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "adapter_model.bin is a pickle"),
    ],
)
def test_a_broken_adapter_is_told_what_it_lacks(adapter, damage, message):
    damage(adapter)
    assert message in words(shown("model", **uploaded(adapter)))


def test_a_folder_that_is_saved_again_has_another_version_and_other_results(adapter):
    base = adapter.parent / "base"

    def version_of(folder):
        return shown("leak", model=str(folder), model_version="")["data"]["reset"]["model_version"]

    before = version_of(base), version_of(adapter)
    first = shown("leak", model=str(base), model_version=before[0])["facts"]
    model = tiny_model("llama", vocab_size=50304)
    with torch.no_grad():
        model.lm_head.weight.mul_(3)
    model.save_pretrained(base)
    os.utime(base / "model.safetensors", (1, 1))  # as when an older checkpoint is copied over it
    assert version_of(base) != before[0] and version_of(adapter) != before[1]
    assert "reset" in shown("leak", model=str(base), model_version=before[0])["data"]
    assert shown("leak", model=str(base), model_version=version_of(base))["facts"]["alone_loss"] != first["alone_loss"]


def with_byte_fallback():
    """As the SentencePiece tokenizers of Llama 2 and Gemma are."""
    vocabulary = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {token: index for index, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_a_token_table_writes_what_its_tokenizer_would(tokenizer, other_tokenizer):
    text = "a 日本語 é\n\n  two 🙂 a"
    for each in (tokenizer, other_tokenizer, with_byte_fallback()):
        [feature] = packing.tokenize([text], each)
        assert TokenTable.of(each).decode(feature["input_ids"]).lstrip() == text + each.eos_token
