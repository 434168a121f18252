import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch

from demos.checkpoints import admitting, checkpoint, holding, tokenizing, worker
from demos.checkpoints.admitting import on_disk
from demos.checkpoints.safe_copy import Files, make_safe_copy
from demos.server.hosting import is_public
from demos.state.settings import Settings
from packing import PackingError
from packing.models.checkpoints import load_model
from packing.models.random_models import tiny_model
from tests.demos.support import LOCAL, PUBLIC, problem, shown, uploaded, words


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "given")
    return tmp_path / "given"


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def described(settings, hosting):
    return checkpoint.chosen(Settings.from_json(json.dumps(settings)), hosting)


@pytest.mark.parametrize(
    "environment",
    [{"SPACE_ID": "a/b"}, {"GRADIO_SHARE": "True"}, {"GRADIO_SERVER_NAME": "0.0.0.0"}, {"GRADIO_SERVER_NAME": "box"}],
)
def test_what_counts_as_public(environment):
    assert is_public(environment) and not is_public({"GRADIO_SERVER_NAME": "[::1]", "GRADIO_SHARE": "False"})


@pytest.mark.slow
def test_only_the_owner_can_name_a_folder(folder):
    assert shown("detector", model=str(folder), recipes=("isolate",))["facts"]["isolate_verdict"] == "exact"
    for name in (str(folder), "../main", "~", "a/b/c", "https://localhost/model"):
        assert "takes a public model" in problem("detector", PUBLIC, model=name)


def test_a_strangers_copy_has_nothing_that_steers_loading(folder, tokenizer, tmp_path, monkeypatch):
    tokenizer.save_pretrained(folder)
    edit(folder / "config.json", attn_implementation="a/kernel", transformers_weights="x.bin", auto_map={"A": "x.A"})
    steering = {"fast_tokenizer_files": ["../x.json"], "vocab": "/x.json", "tokenizer_class": "x.A"}
    edit(folder / "tokenizer_config.json", **steering)
    (folder / "x.py").write_text("raise SystemExit")
    admitted, files = described(uploaded(folder), PUBLIC), {}
    for part in ("tokenizer", "weights"):
        with on_disk(copy := admitted.only(part)):
            files[part] = {file.name: file.read_bytes() for file in Path(copy.source).iterdir()}
    assert files["weights"].keys() == {"config.json", "model.safetensors"}
    assert files["tokenizer"].keys() == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    }
    text = b"".join(content for part in files.values() for name, content in part.items() if "config" in name).decode()
    assert not any(word in text for word in ("kernel", "x.bin", "x.A", "x.json"))
    assert tokenizing.table_of(admitted).decode(tokenizer("a b")["input_ids"]) == "a b"
    model, ids = holding._load(admitted, "float32").model.cpu(), torch.tensor([[5, 6, 7]])
    monkeypatch.setattr(worker, "_TURN_SECONDS", float("inf"))
    assert torch.allclose(model(ids).logits, tiny_model("llama")(ids).logits)
    monkeypatch.setattr(worker, "_TURN_SECONDS", -1)
    with pytest.raises(PackingError, match="kept the server busy"):
        model(ids)


@pytest.mark.parametrize(
    ("damage", "hosting", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), LOCAL, "is a pickle"),
        (lambda f: edit(f / "config.json", text_config={"quantization_config": {"a": 1}}), LOCAL, "quantised"),
        (lambda f: edit(f / "config.json", model_type="mine"), LOCAL, "own code is never run"),
        (lambda f: edit(f / "model.safetensors.index.json", weight_map={"a": "../b.bin"}), LOCAL, "not safetensors"),
        (lambda f: edit(f / "config.json", hidden_size=8192, intermediate_size=65536), PUBLIC, "6.5B parameters"),
        (lambda f: edit(f / "config.json", vocab_size=10**8, hidden_size=2), LOCAL, "vocab_size is 100,000,000"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_fetched(folder, tmp_path, damage, hosting, message):
    damage(folder)
    files = Files(
        {file.name: file.stat().st_size for file in folder.iterdir()}, lambda n, to: shutil.copy(folder / n, to)
    )
    with pytest.raises(PackingError, match=message):
        make_safe_copy(files, "weights", tmp_path / "copy", hosting, None)
    assert not list((tmp_path / "copy").glob("*.safetensors"))


def test_large_files_are_refused_unfetched(tmp_path):
    with pytest.raises(PackingError, match="too large"):
        make_safe_copy(
            Files({"config.json": 1, "model.safetensors": 10**10}, pytest.fail), "weights", tmp_path, PUBLIC, None
        )


@pytest.mark.system
def test_an_adapter_is_plain_lora_and_cannot_name_a_server_folder(folder, tmp_path):
    adapter = tmp_path / "adapter"
    peft.get_peft_model(load_model(folder), peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(adapter)
    assert "takes a public model" in problem("detector", PUBLIC, **uploaded(adapter))
    edit(adapter / "adapter_config.json", target_modules="(a+)+$")
    assert "target_modules" in problem("detector", **uploaded(adapter))
    edit(adapter / "adapter_config.json", target_modules=["q_proj", "v_proj"])
    assert shown("detector", **uploaded(adapter), recipes=("naive",))["facts"]["naive_verdict"] == "leaks"


@pytest.mark.slow
def test_a_pasted_hub_url_is_fetched_without_the_owners_token(monkeypatch):
    from huggingface_hub.utils import _headers

    monkeypatch.setattr(_headers, "get_token", lambda: pytest.fail("the owner's token was read"))
    monkeypatch.setattr(checkpoint, "OFFERED", {})
    pythia = checkpoint.named("https://huggingface.co/EleutherAI/pythia-70m/tree/main", PUBLIC)
    assert tokenizing.table_of(pythia).eos_token_id == 0
    with on_disk(pythia):
        assert pythia.is_untrusted and Path(pythia.source, "model.safetensors").exists()


@pytest.mark.slow
def test_a_hub_url_may_name_a_revision_and_a_subfolder(folder, monkeypatch):
    def model_info(_, name, revision, **options):
        assert (name, revision) == ("a/b", "step10")
        files = [SimpleNamespace(rfilename=f"final/{file.name}", size=file.stat().st_size) for file in folder.iterdir()]
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename="model-1.safetensors", size=1), *files])

    def download(_, name, file, revision, local_dir, **options):
        assert revision == "abc" and file.startswith("final/")
        (local_dir / "final").mkdir(exist_ok=True)
        return shutil.copy(folder / Path(file).name, local_dir / file)

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)
    monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", download)
    panel = shown("detector", PUBLIC, model="hf.co/a/b/tree/step10/final", recipes=["naive"])
    assert panel["facts"]["naive_verdict"] == "leaks"


def test_copies_and_loaded_models_are_bounded_and_a_copy_in_use_stays(folder):
    first, *others = (described(uploaded(folder), LOCAL) for _ in range(5))
    with on_disk(first):
        for other in others:
            with on_disk(other):
                holding.for_training(other)
        assert Path(first.source, "model.safetensors").exists()
    assert [Path(each.source).exists() for each in (first, *others)] == [False, False, True, True, True]
    assert [each for each, _ in holding._held if not each.is_default] == others[-1:]


@pytest.mark.slow
def test_a_visitors_model_outlives_the_checks_of_others(tokenizer, tmp_path, folder):
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "own")
    tokenizer.save_pretrained(tmp_path / "own")
    own = uploaded(tmp_path / "own")
    assert "your uploaded model" in words(shown("editor", **own))
    for _ in range(3):
        assert shown("detector", **uploaded(folder), recipes=["naive"])["facts"]["naive_verdict"] == "leaks"
    assert not Path(described(own, LOCAL).source).exists()
    assert shown("editor", flips="16.4", **own)["facts"]["verdict"] == "leaks"


@pytest.mark.slow
def test_only_what_is_chosen_is_checked(folder):
    given = uploaded(folder) | {"recipes": ["positions_no_cache"]}
    assert "shrunk" in words(shown("detector", **given, config_only=True)) and "shrunk" not in words(
        shown("detector", **given)
    )
    assert "on tiny:mamba: ✕ leaks" in words(shown("detector", **given, architecture="mamba"))


def test_a_damaged_upload_is_named_without_a_path_of_the_server(folder):
    (folder / "model.safetensors").write_bytes(b"broken")
    message = problem("detector", **uploaded(folder))
    assert "damaged" in message and "/" not in message


class Hub(BaseHTTPRequestHandler):
    """A stand-in for the Hub, with a model that is gated, one whose request hangs, and no others."""

    released = threading.Event()

    def do_GET(self):
        if "hanging" in self.path:
            self.released.wait(60)
            return
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "message"),
    [("a/missing", "no public model of this name"), ("a/gated", "is gated"), ("a/hanging", "did not deliver")],
)
def test_the_hubs_refusals_name_only_remedies_that_a_public_server_takes(name, message, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(admitting, "_HUB_SECONDS", 0.5 if "hanging" in name else 30)
        Hub.released.clear()
        said = problem("detector", PUBLIC, model=name)
        Hub.released.set()
        hub.shutdown()
    assert message in said and ("tokenizer.json" if "gated" in name else "upload the model's files") in said
    assert not any(remedy in said for remedy in ("log in", "folder", "127.0.0.1"))
