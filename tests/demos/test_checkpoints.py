import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch

from demos.checkpoints import admitting, checkpoint, holding, safe_copy
from demos.checkpoints.admitting import on_disk
from demos.checkpoints.safe_copy import Files, make_safe_copy
from demos.server import worker
from demos.server.hosting import is_public
from demos.views import detector
from packing import PackingError
from packing.models.checkpoints import load_model
from packing.models.tiny import tiny_model
from tests.demos.support import LOCAL, PUBLIC, on_server, problem, shown, words


@pytest.fixture(scope="module", autouse=True)
def one_count_for_each_config():
    """A model's size is counted in a process of its own, which takes seconds, and most tests upload the same one."""
    small_enough, require_small = set(), safe_copy._require_small

    def remembering(folder, hosting):
        key = (folder / "config.json").read_text(), hosting
        if key not in small_enough:
            require_small(folder, hosting)
            small_enough.add(key)

    with patch.object(safe_copy, "_require_small", remembering):
        yield


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "given")
    return tmp_path / "given"


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def uploads(folder):
    return {"checked": "uploaded", "uploads": [on_server(file) for file in folder.iterdir()]}


def described(settings, hosting):
    return detector.checked(detector.Options.from_json(json.dumps(settings)), hosting)


@pytest.mark.parametrize(
    "environment",
    [{"SPACE_ID": "a/b"}, {"GRADIO_SHARE": "True"}, {"GRADIO_SERVER_NAME": "0.0.0.0"}, {"GRADIO_SERVER_NAME": "box"}],
)
def test_what_counts_as_public(environment):
    assert is_public(environment) and not is_public({"GRADIO_SERVER_NAME": "[::1]", "GRADIO_SHARE": "False"})


@pytest.mark.slow
def test_only_the_owner_can_name_a_folder(folder):
    assert shown("detector", checkpoint=str(folder), recipes=("isolate",))["facts"]["isolate_verdict"] == "exact"
    for name in (str(folder), "../main", "~", "a/b/c", "https://localhost/model"):
        assert "takes a public model" in problem("detector", PUBLIC, checkpoint=name)


def test_a_strangers_copy_has_nothing_that_steers_loading(folder, tokenizer, tmp_path, monkeypatch):
    tokenizer.save_pretrained(folder)
    edit(folder / "config.json", attn_implementation="a/kernel", transformers_weights="x.bin", auto_map={"A": "x.A"})
    edit(folder / "tokenizer_config.json", chat_template="{{ forever }}", fast_tokenizer_files=["../x.json"])
    (folder / "x.py").write_text("raise SystemExit")
    admitted = described(uploads(folder), PUBLIC)
    with on_disk(admitted):
        copy = Path(admitted.source)
    assert {file.name for file in copy.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    text = (copy / "config.json").read_text() + (copy / "tokenizer_config.json").read_text()
    assert not any(word in text for word in ("kernel", "x.bin", "x.A", "forever", "x.json"))
    loaded = holding.tokenizer_of(admitted)
    assert loaded.chat_template is None and loaded("a b", add_special_tokens=False) == tokenizer("a b")
    model, ids = holding.Loaded(admitted, "float32").model.cpu(), torch.tensor([[5, 6, 7]])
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
        make_safe_copy(files, tmp_path / "copy", hosting, None)
    assert not list((tmp_path / "copy").glob("*.safetensors"))


def test_large_files_are_refused_unfetched(tmp_path):
    with pytest.raises(PackingError, match="too large"):
        make_safe_copy(Files({"config.json": 1, "model.safetensors": 10**10}, pytest.fail), tmp_path, PUBLIC, None)


@pytest.mark.system
def test_an_adapter_is_plain_lora_and_cannot_name_a_server_folder(folder, tmp_path):
    adapter = tmp_path / "adapter"
    peft.get_peft_model(load_model(folder), peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(adapter)
    assert "takes a public model" in problem("detector", PUBLIC, **uploads(adapter))
    edit(adapter / "adapter_config.json", target_modules="(a+)+$")
    assert "target_modules" in problem("detector", **uploads(adapter))
    edit(adapter / "adapter_config.json", target_modules=["q_proj", "v_proj"])
    assert shown("detector", **uploads(adapter), recipes=("naive",))["facts"]["naive_verdict"] == "leaks"


@pytest.mark.slow
def test_a_pasted_hub_url_is_fetched_without_the_owners_token(monkeypatch):
    from huggingface_hub.utils import _headers

    monkeypatch.setattr(_headers, "get_token", lambda: pytest.fail("the owner's token was read"))
    monkeypatch.setattr(checkpoint, "OFFERED", {})
    pythia = checkpoint.named("https://huggingface.co/EleutherAI/pythia-70m/tree/main", PUBLIC)
    assert holding.tokenizer_of(pythia).eos_token == "<|endoftext|>"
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
    panel = shown("detector", PUBLIC, checkpoint="hf.co/a/b/tree/step10/final", recipes=["naive"])
    assert panel["facts"]["naive_verdict"] == "leaks"


def test_copies_and_loaded_models_are_bounded_and_a_copy_in_use_stays(folder):
    first, *others = (described(uploads(folder), LOCAL) for _ in range(5))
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
    files = uploads(tmp_path / "own")
    own = {"model": "own", "own_uploads": files["uploads"]}
    assert "your uploaded checkpoint" in words(shown("editor", **own))
    for _ in range(3):
        assert shown("detector", **uploads(folder), recipes=["naive"])["facts"]["naive_verdict"] == "leaks"
    assert not Path(described(files, LOCAL).source).exists()
    assert shown("editor", flips="16.4", **own)["facts"]["verdict"] == "leaks"


@pytest.mark.slow
def test_only_the_chosen_source_is_checked(folder):
    (folder / "model.safetensors").unlink()
    broken = uploads(folder) | {"checkpoint": "tiny:mamba", "recipes": ["positions_no_cache"]}
    assert "needs config.json and model.safetensors" in problem("detector", **broken)
    assert "on tiny:mamba: ✕ leaks" in words(shown("detector", **broken | {"checked": "named"}))


def test_a_damaged_upload_is_named_without_a_path_of_the_server(folder):
    (folder / "model.safetensors").write_bytes(b"broken")
    message = problem("detector", **uploads(folder))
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
        said = problem("detector", PUBLIC, checkpoint=name)
        Hub.released.set()
        hub.shutdown()
    assert message in said and "upload the checkpoint's files" in said
    assert not any(remedy in said for remedy in ("log in", "folder", "127.0.0.1"))
