"""One archive with all that a run needs: the data, the tokenizer and its template, the script and the library."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from packing.lab import ModelFiles

from ..checkpoints import tokenizing
from ..checkpoints.checkpoint import chosen
from ..checkpoints.inspecting import is_adapter
from ..checkpoints.safe_copy import is_wanted
from ..data.examples import reader_of
from ..data.training import Training, training_of
from ..server.hosting import MB, Hosting
from ..state.settings import Settings
from ..state.uploads import Upload
from .commands import LIBRARY, MODEL, SCRIPT, TOKENIZER, file_name, whole_path
from .scripts import Weights, script

NAME = "packing-job"
# A test holds these to pyproject.toml. The library needs nothing that only the app does.
REQUIREMENTS = ["torch>=2.8", "transformers>=5.17,<6", "accelerate>=1.10", "peft>=0.18", "datasets>=4.0", "pyarrow>=21"]
REQUIREMENTS += ["filelock>=3.13", "charset-normalizer>=3.3", "openpyxl>=3.1", "numpy>=1.26", "highspy>=1.9"]
REQUIREMENTS += ["psutil>=5.9", "tqdm>=4.66"]
_MOST_MODEL_BYTES = 200 * MB  # of uploaded files, that go back to their owner in the archive
_PYPROJECT = f"""\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "packing-lab"
requires-python = ">=3.11"
dynamic = ["version"]
dependencies = {json.dumps(REQUIREMENTS)}
scripts = {{ packing = "packing.cli:main" }}

[tool.setuptools]
packages.find.include = ["packing*"]
dynamic.version.attr = "packing.version.__version__"
"""


@dataclass(frozen=True)
class Archive:
    settings: Settings
    hosting: Hosting
    training: Training

    @classmethod
    def of(cls, settings: Settings, hosting: Hosting) -> "Archive":
        tokenizing.require_one_model(settings, hosting)
        return cls(settings, hosting, training_of(settings, hosting))

    @property
    def commands(self) -> str:
        turns = " --no-eos-ends-example" * self.training.data.has_turns  # some templates look like joined examples
        return (
            f"pip install ./{LIBRARY}{'' if self.training.trainer == 'loop' else ' trl'}\n"
            f"packing check{turns} -- python {SCRIPT}   # are the examples kept apart?\n"
            f"python {SCRIPT}"
        )

    @property
    def script(self) -> str:
        settings, hosting = self.settings, self.hosting
        reading = reader_of(settings, hosting).arguments
        return script(self.training, self._weights(), file_name(settings, self.training.data), reading)

    @property
    def still_needed(self) -> str | None:
        """What the visitor must add."""
        if self._weights().name != f"./{MODEL}" or _has_weights(self._model_files):
            return None
        return f"It holds no weights. Copy them into its folder “{MODEL}”, or give their Hub id under “Your model”."

    @property
    def _model_files(self) -> dict[str, Upload]:
        """All that were uploaded, or if they are too large, only the config."""
        wanted = {file.name: file for file in self.settings.model_files if is_wanted(file.name)}
        for chosen_names in (wanted.keys(), wanted.keys() & {"config.json", "adapter_config.json"}):
            if sum(wanted[name].stored_size() for name in chosen_names) <= _MOST_MODEL_BYTES:
                return {name: wanted[name] for name in chosen_names}
        return {}

    def _weights(self) -> Weights:
        settings, checkpoint = self.settings, chosen(self.settings, self.hosting)
        has_own = _has_weights(file.name for file in settings.model_files)
        if settings.model_files and (has_own or not settings.model.strip()):
            return Weights(f"./{MODEL}", {}, is_adapter(checkpoint))
        name, where = ModelFiles(settings.model if settings.model_files else checkpoint.name).on_the_hub()
        return Weights(name if self.hosting.public else whole_path(name), where, is_adapter(checkpoint))

    def zipped(self) -> bytes:
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in self._files():
                archive.writestr(f"{NAME}/{name}", data)
        return content.getvalue()

    def _files(self) -> Iterator[tuple[str, Any]]:
        settings, forecast = self.settings, self.training.forecast
        gain = f"This job computes {forecast.headline}.\n{forecast.breakdown}\n{forecast.basis}"
        parts = [gain, self.still_needed, "In this folder, with Python 3.11 or newer:", self.commands]
        yield "README.txt", "\n\n".join(filter(None, parts)) + "\n"
        yield SCRIPT, self.script
        data = settings.file.read() if settings.file else settings.text.encode(errors="replace")
        yield file_name(settings, self.training.data), data
        for name, content in tokenizing.saved_files(chosen(settings, self.hosting)).items():
            yield f"{TOKENIZER}/{name}", content
        for name, file in self._model_files.items():
            yield f"{MODEL}/{name}", file.read()
        yield f"{LIBRARY}/pyproject.toml", _PYPROJECT
        library = Path(str(files("packing")))
        for path in sorted(library.rglob("*.py")):
            yield f"{LIBRARY}/packing/{path.relative_to(library).as_posix()}", path.read_bytes()


def _has_weights(names: Iterable[str]) -> bool:
    return any(name.endswith((".safetensors", ".bin")) for name in names)
