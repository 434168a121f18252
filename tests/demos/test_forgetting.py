"""What is forgotten is gone from the server's disk and memory, and nothing else is."""

import gc
import json
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import pytest
from gradio_client import Client

from demos.checkpoints import holding
from demos.page.events import build
from demos.server.forgetting import empty_caches, forgettable
from demos.views import SECTIONS
from packing.models.random_models import tiny_model
from tests.demos.support import LOCAL, uploaded


def holders_of(halves):
    """The containers in this process that hold the text. It comes in halves, so that the test holds no copy."""
    gc.collect()
    found, seen, waiting = [], set(), gc.get_objects()
    while waiting:
        container = waiting.pop()
        for each in gc.get_referents(container):
            if type(each) is str and halves[0] in each and "".join(halves) in each:
                found.append(type(container).__name__)
            elif type(each) in (dict, tuple) and not gc.is_tracked(each) and id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
    return found


@pytest.mark.system
def test_forgetting_leaves_no_text_model_or_copy_and_keeps_another_visitors(tmp_path, tokenizer):
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    mine, theirs, halves = uploaded(tmp_path), uploaded(tmp_path), (uuid.uuid4().hex[:6], uuid.uuid4().hex[:6])
    with build(LOCAL).queue() as blocks:
        _, address, _ = blocks.launch(prevent_thread_lock=True, quiet=True, share=False)

    def ask(event, argument):
        client = Client(address, verbose=False)
        result = json.loads(client.predict(json.dumps(argument), api_name=f"/page_{event}"))
        client.close()
        return not result.get("failed")

    def copies():
        return len(list(Path(tempfile.gettempdir()).glob("packing-lab-*/*/tokenizer.json")))

    try:
        assert ask("pack", theirs)
        before = copies()
        for event in ("pack", "stats", "home", "reading", "leak", "make_link"):
            assert ask(event, mine | {"text": f"My password is {''.join(halves)}.\nIt is long.", "capacity": 64})
        with httpx.Client(base_url=f"{address}gradio_api") as dropped:  # as when a newer edit cancels a request
            request = {"data": [json.dumps({"text": "".join(halves)})], "session_hash": "dropped"}
            dropped.post("queue/join", json=request | {"fn_index": list(SECTIONS).index("pack")}).raise_for_status()
        del request
        assert (
            ask("pack", theirs)
            and holders_of(halves)
            and copies() == before + 1
            and any(each.uploads for each, _ in holding._held)
        )
        ask("forget", [file["id"] for file in mine["model_files"]])
        deadline = time.monotonic() + 10  # the client's own threads are ending
        while (holders := holders_of(halves)) and time.monotonic() < deadline:
            time.sleep(0.5)
        assert not holders and copies() == before and not any(each.uploads for each, _ in holding._held)
        assert ask("leak", theirs) and not ask("pack", mine)
    finally:
        blocks.close()


def test_a_call_that_is_under_way_when_the_caches_are_emptied_is_not_kept():
    calls = []

    @forgettable(4)
    def read(text, is_interrupted):
        calls.append(text)
        if is_interrupted:
            empty_caches()

    for _ in range(2):
        read("interrupted", True)
    for _ in range(2):
        read("kept", False)
    assert calls == ["interrupted", "interrupted", "kept"]
