import json
import random
from dataclasses import asdict, replace

import pytest

from demos.page import links
from demos.page.tabs import AllSettings as Settings
from demos.server.hosting import LINK_BYTES
from demos.state.samples import samples
from demos.state.uploads import Upload
from tests.demos.support import LOCAL, NASTY, in_browser

# As made by "Make a link to this" in the first release.
RELEASED_LINK = (
    "?view=speed&strategy=bfd&attention=positions_4d_mask&timed=small&effort=quick&neighbours=shuffled"
    "&recipes=naive%2Cisolate&capacity=96&row=2&seed=3&text=q%2Cr%0Aa%2Cb&columns=prompt%3Dq%2C+completion%3Dr"
    "&layer=3&checkpoint=tiny%3Amamba&paragraphs=0&chat=1&v=1&model=distilbert%2Fdistilgpt2"
)


def restored(link):
    opened = links.decode(link, LOCAL)
    return Settings.from_json(json.dumps(opened.settings)), opened.problems


def test_a_link_restores_every_setting_that_it_can_hold():
    given = Settings(
        **{"view": "leak", "part": "editor", "text": f"{NASTY}\né & #", "format": "text", "columns": {"text": "a, b"}},
        **{"paragraphs": True, "chat": True, "per_turn": True, "model": "distilbert/distilgpt2", "capacity": 64},
        **{"strategy": "bfd", "overflow": "split", "share_prefixes": True, "row": 2, "token": 0, "layer": 0, "head": 4},
        **{"attention": "positions_4d_mask", "flips": "16.4", "shifts": (1, -1), "challenge": "mend", "seed": 7},
        **{"reset_positions": False, "boundary_labels": False, "timed": "chosen", "effort": "full"},
        **{"neighbours": "shuffled", "architecture": "mamba", "config_only": True, "recipes": ("naive",)},
        **{"encoding": "cp1252", "sheet": "A & B", "header_line": 0, "control_tokens": "text", "answers": "both"},
        **{"batch_size": 2, "accumulation": 16, "trainer": "dpo", "raced": "rows", "pass_capacity": 512},
        **{"head_mask": "block", "numbers": (*range(-9, 9), *range(6)), "exercise": "window", "may_read": "k < q"},
        **{"position": "i + 1", "label": "0"},
    )
    untested = {name for name, value in asdict(given).items() if value == getattr(Settings(), name)}
    files = {"file", "model_files", "report", "timings"}
    assert untested == files | {"model_version", "edited_row"}
    link, left_out = links.encode(given, LOCAL)
    assert restored(link) == (given, []) and not left_out and "<" not in link


def test_100_kb_of_examples_travel_in_the_fragment_and_more_are_reported_at_both_ends():
    text = random.Random(0).randbytes(LINK_BYTES // 2).hex()
    link, left_out = links.encode(Settings(text=text), LOCAL)
    assert restored(link)[0].text == text and not left_out and len(link.partition("#")[0]) < 600
    for too_much in (Settings(text=text + "!"), Settings(file=Upload("a.csv", 10**6, id="a/a.csv"))):
        link, left_out = links.encode(too_much, LOCAL)
        opened, [problem] = restored(link)
        assert "the examples" in left_out[0] and "Missing from this link: the examples" in problem
        assert (opened.text, opened.file) == ("", None)


def test_a_small_upload_and_a_sample_travel():
    file = Upload(**in_browser("a.parquet", bytes(range(256))))
    assert restored(links.encode(Settings(file=file), LOCAL)[0])[0].file == file
    link, _ = links.encode(Settings(text=samples()["logs"].text), LOCAL)
    assert "sample=logs" in link and restored(link)[0].text == samples()["logs"].text


def test_a_link_of_the_first_release_still_opens():
    wanted = Settings(view="speed", text="q,r\na,b", columns={"prompt": "q", "completion": "r"}, chat=True, seed=3)
    wanted = replace(wanted, strategy="bfd", attention="positions_4d_mask", effort="quick", neighbours="shuffled")
    wanted = replace(wanted, recipes=("naive", "isolate"), capacity=96, row=2, layer=3, architecture="mamba")
    assert restored(RELEASED_LINK) == (replace(wanted, model="distilbert/distilgpt2"), [])


def test_what_a_link_cannot_set_is_reported_or_ignored(tmp_path):
    found, problems = restored("?v=2&capacity=-1&file=/etc/passwd&model_files=x&row=3")
    assert found == Settings(text="", row=3) and len(problems) == 2
    link, left_out = links.encode(Settings(model=str(tmp_path)), LOCAL)
    assert tmp_path.name not in link and left_out and "a folder or was uploaded" in restored(link)[1][0]


def test_a_links_model_is_offered_and_not_loaded():
    for link in (links.encode(Settings(model="someone/model"), LOCAL)[0], "?checkpoint=someone/model"):
        assert (restored(link)[0].model, links.decode(link, LOCAL).offered) == ("", "someone/model")


@pytest.mark.parametrize("cut", [1, 2, 3, 9, 30])
def test_a_link_that_was_cut_short_says_so(cut):
    link, _ = links.encode(Settings(text="one\ntwo and three\nfour, five, six and seven"), LOCAL)
    found, problems = restored(link[: -8 - cut])
    assert "cut short" in problems[0] and found.text == ""
