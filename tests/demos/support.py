import base64
import io
import json
import re
import shutil
import uuid
import zipfile
from functools import cache
from pathlib import Path

from gradio.utils import get_upload_folder

import packing
from demos.lessons.prose import facts_in
from demos.server.hosting import Hosting
from demos.state.samples import samples
from demos.views import SECTIONS
from packing.detector.report import as_json
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES

LOCAL, PUBLIC = Hosting(), Hosting(public=True)
NASTY = "<script>window.hacked=1</script> ${1+1} </b> =1+1 <img src=x onerror=window.hacked=1> {{7*7}}"


def shown(section, hosting=LOCAL, **settings):
    """The panel that a visitor is left with."""
    *_, value = SECTIONS[section].panels(json.dumps(settings), hosting)
    return json.loads(value)


def words(panel):
    return re.sub("<[^>]*>", "", panel["html"]).replace("&#39;", "'")


def problem(section, hosting=LOCAL, **settings):
    panel = shown(section, hosting, **settings)
    assert panel["failed"] and "server's log" not in words(panel), panel["html"]
    return words(panel)


def in_browser(name, content):
    content = content if isinstance(content, bytes) else content.encode()
    return {"name": name, "size": len(content), "content": base64.b64encode(content).decode()}


def on_server(path):
    """Puts a file where Gradio puts an upload."""
    folder = Path(get_upload_folder(), uuid.uuid4().hex)
    folder.mkdir(parents=True)
    shutil.copy(path, folder)
    return {"name": path.name, "size": path.stat().st_size, "id": f"{folder.name}/{path.name}"}


def uploaded(folder, *names):
    """The settings after these files of a folder, or all, are uploaded as the model."""
    return {"model_files": [on_server(file) for file in folder.iterdir() if not names or file.name in names]}


def unpacked(folder, hosting=LOCAL, **settings):
    """The folder of the archive that the page gives."""
    panel = shown("archive", hosting, **settings)
    assert not panel["failed"], words(panel)
    [content] = panel["files"].values()
    zipfile.ZipFile(io.BytesIO(base64.b64decode(content))).extractall(folder)
    return Path(folder, "packing-job")


def settings_of(step):
    """What the browser sends for a step of a lesson."""
    return step.settings | {"text": samples()[step.settings["source"]].text}


def assert_holds(step, facts):
    """The live numbers bear out what the step's text takes for granted, and it quotes none that is missing."""
    for name, wanted in step.holds.items():
        if isinstance(wanted, str):
            assert facts[name] == wanted, (step.title, name)
        else:
            assert wanted[0] <= float(re.sub("[,%×°]", "", facts[name])) <= wanted[1], (step.title, name, facts[name])
    assert facts_in(f"{step.text}\n\n{step.reveal}") <= facts.keys(), step.title


@cache
def leaking_report():
    """The bytes of a JSON report on a job that only joins its examples."""
    return as_json({"job": packing.check(tiny_model("llama"), RECIPES["naive"].collate)}).encode()
