from urllib.parse import parse_qsl

from demos.state import links
from demos.state.samples import samples
from demos.state.settings import Settings
from tests.demos.support import LOCAL, NASTY


def restored(query):
    values, problems = links.decode(dict(parse_qsl(query)), LOCAL)
    return Settings(**values | {"recipes": tuple(values.get("recipes", ()))}), problems


def test_a_link_restores_the_settings():
    given = Settings("leak", f"{NASTY}\né & #", chat=True, model="distilbert/distilgpt2", row=2, recipes=("naive",))
    query, left_out = links.encode(given, LOCAL)
    assert restored(query) == (given, []) and not left_out and "<" not in query


def test_long_examples_are_named_if_they_are_a_sample_and_else_reported():
    logs = samples()["logs"].text
    assert restored(links.encode(Settings(text=logs), LOCAL)[0])[0].text == logs
    query, left_out = links.encode(Settings(text=logs + "!", file="a.csv"), LOCAL)
    assert len(left_out) == 2 and "Day" not in query


def test_a_version_1_link_still_opens():
    query = "v=1&view=speed&strategy=bfd&effort=quick&capacity=96&row=2&text=a%0Ab&chat=1&recipes=naive%2Cisolate"
    wanted = {"strategy": "bfd", "effort": "quick", "capacity": 96, "row": 2, "recipes": ("naive", "isolate")}
    assert restored(query) == (Settings("speed", "a\nb", chat=True, **wanted), [])


def test_what_a_link_cannot_set_is_reported_or_ignored():
    found, problems = restored("v=2&capacity=-1&model=/etc&file=/etc/passwd&own=x&row=3")
    assert found == Settings(row=3, recipes=()) and len(problems) == 3
