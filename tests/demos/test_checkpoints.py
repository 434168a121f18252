import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

from demos.checkpoints import admitting, holding
from demos.checkpoints.safe_copy import Files, vet
from demos.server import worker
from demos.server.hosting import Hosting, is_public
from demos.state.settings import Settings
from packing import PackingError
from packing.models.checkpoints import load_model
from packing.models.tiny import tiny_model
from tests.demos.support import LOCAL, PUBLIC, problem, shown


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "given")
    return tmp_path / "given"


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def uploads(folder):
    return tuple(map(str, folder.iterdir()))


@pytest.mark.parametrize(
    "environment",
    [{"SPACE_ID": "a/b"}, {"GRADIO_SHARE": "True"}, {"GRADIO_SERVER_NAME": "0.0.0.0"}, {"GRADIO_SERVER_NAME": "box"}],
)
def test_what_counts_as_public(environment):
    assert is_public(environment) and not is_public({"GRADIO_SERVER_NAME": "[::1]", "GRADIO_SHARE": "False"})


def test_only_the_owner_can_name_a_folder(folder):
    assert shown("detector", checkpoint=str(folder), recipes=("isolate",))["facts"]["isolate_verdict"] == "exact"
    for name in (str(folder), "../main", "~", "a/b/c", "https://localhost/model"):
        assert "takes a public model" in problem("detector", PUBLIC, checkpoint=name)


def test_a_strangers_copy_has_nothing_that_steers_loading(folder, tokenizer, tmp_path, monkeypatch):
    tokenizer.save_pretrained(folder)
    edit(folder / "config.json", attn_implementation="a/kernel", transformers_weights="x.bin", auto_map={"A": "x.A"})
    edit(folder / "tokenizer_config.json", chat_template="{{ forever }}", fast_tokenizer_files=["../x.json"])
    (folder / "x.py").write_text("raise SystemExit")
    checkpoint = admitting.admit(Settings(uploads=uploads(folder)), PUBLIC)
    copy = Path(checkpoint.source)
    assert {file.name for file in copy.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    text = (copy / "config.json").read_text() + (copy / "tokenizer_config.json").read_text()
    assert not any(word in text for word in ("kernel", "x.bin", "x.A", "forever", "x.json"))
    loaded = holding.tokenizer_of(checkpoint)
    assert loaded.chat_template is None and loaded("a b", add_special_tokens=False) == tokenizer("a b")
    model, ids = holding.Loaded(checkpoint).model.cpu(), torch.tensor([[5, 6, 7]])
    monkeypatch.setattr(worker, "_TURN_SECONDS", float("inf"))
    assert torch.allclose(model(ids).logits, tiny_model("llama")(ids).logits)
    monkeypatch.setattr(worker, "_TURN_SECONDS", -1)
    with pytest.raises(PackingError, match="kept the server busy"):
        model(ids)


@pytest.mark.parametrize(
    ("damage", "hosting", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), LOCAL, "Pickled weights"),
        (lambda f: edit(f / "config.json", text_config={"quantization_config": {"a": 1}}), LOCAL, "quantised"),
        (lambda f: edit(f / "config.json", model_type="mine"), LOCAL, "own code is never run"),
        (lambda f: edit(f / "model.safetensors.index.json", weight_map={"a": "../b.bin"}), LOCAL, "not safetensors"),
        (lambda f: edit(f / "config.json", hidden_size=8192, intermediate_size=65536), PUBLIC, "6.5B parameters"),
        (lambda f: edit(f / "config.json", vocab_size=10**8, hidden_size=2), LOCAL, "vocab_size is 100,000,000"),
        (
            lambda f: edit(f / "tokenizer.json", normalizer={"normalizers": [{"content": "aaaaa"}] * 3}),
            LOCAL,
            "multiply",
        ),
    ],
)
def test_a_refusal_comes_before_any_weights_are_fetched(folder, tmp_path, damage, hosting, message):
    damage(folder)
    files = Files(
        {file.name: file.stat().st_size for file in folder.iterdir()}, lambda n, to: shutil.copy(folder / n, to)
    )
    with pytest.raises(PackingError, match=message):
        vet(files, tmp_path / "copy", hosting, None)
    assert not list((tmp_path / "copy").glob("*.safetensors"))


def test_large_files_are_refused_unfetched(tmp_path):
    with pytest.raises(PackingError, match="too large"):
        vet(Files({"config.json": 1, "model.safetensors": 10**10}, pytest.fail), tmp_path, PUBLIC, None)


def test_an_adapter_is_plain_lora_and_cannot_name_a_server_folder(folder, tmp_path):
    adapter = tmp_path / "adapter"
    peft.get_peft_model(load_model(folder), peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(adapter)
    assert "takes a public model" in problem("detector", PUBLIC, uploads=uploads(adapter))
    edit(adapter / "adapter_config.json", target_modules="(a+)+$")
    assert "target_modules" in problem("detector", uploads=uploads(adapter))
    edit(adapter / "adapter_config.json", target_modules=["q_proj", "v_proj"])
    assert shown("detector", uploads=uploads(adapter), recipes=("naive",))["facts"]["naive_verdict"] == "leaks"


def test_a_hub_model_is_fetched_without_the_owners_token(monkeypatch):
    from huggingface_hub.utils import _headers

    monkeypatch.setattr(_headers, "get_token", lambda: pytest.fail("the owner's token was read"))
    monkeypatch.setattr(admitting, "OFFERED", {})
    checkpoint = admitting.admit(Settings(checkpoint="EleutherAI/pythia-70m"), Hosting(public=True))
    assert checkpoint.stranger and Path(checkpoint.source, "model.safetensors").exists()
    assert holding.tokenizer_of(checkpoint).eos_token == "<|endoftext|>"


def test_vetted_copies_and_loaded_models_are_bounded(folder, tmp_path):
    copies = [shutil.copytree(folder, tmp_path / str(number)) for number in range(4)]
    checkpoints = [admitting.admit(Settings(uploads=uploads(copy)), LOCAL) for copy in copies]
    assert [Path(each.source).exists() for each in checkpoints] == [False, True, True, True]
    with pytest.raises(PackingError, match="made room for others"):
        holding.loaded(checkpoints[0])
    for checkpoint in checkpoints[1:]:
        holding.loaded(checkpoint)
    assert [each for each in holding._held if not each.resident] == checkpoints[-1:]
