"""Settings -> which model is meant. A checkpoint only describes its files; `admitting` fetches them."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from packing.lab import ModelFiles, PackingError, require_choice

from ..server.hosting import Hosting
from ..state.settings import Settings
from ..state.uploads import Upload

SMALLEST = "EleutherAI/pythia-70m"
OFFERED = {"distilbert/distilgpt2": "learned positions", SMALLEST: "partial RoPE"}
TINY = "tiny:"  # followed by an architecture: a random model that needs no download
UPLOADED = "your uploaded model"

Part = Literal["tokenizer", "config", "weights"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for the page
    hosting: Hosting
    copies: str = ""  # how the folders of its safe copies begin, if it is loaded through those
    uploads: tuple[Upload, ...] = ()
    version: str = ""  # of a folder, so that what was saved again is loaded anew
    part: Part = "weights"  # a safe copy holds only one, so that a tokenizer costs no weights

    def only(self, part: Part) -> "Checkpoint":
        return replace(self, part=part)

    @property
    def source(self) -> str:
        """For loading."""
        return f"{self.copies}-{self.part}" if self.copies else self.name

    @property
    def is_default(self) -> bool:
        return self.name == self.hosting.model and not self.copies

    @property
    def is_tiny(self) -> bool:
        return self.name.startswith(TINY)

    @property
    def is_the_apps_own(self) -> bool:
        """Such a model is known to be small."""
        return self.is_default or self.is_tiny or self.name in OFFERED

    @property
    def is_copy(self) -> bool:
        return bool(self.copies)

    @property
    def is_untrusted(self) -> bool:
        return self.is_copy and self.hosting.public


def chosen(settings: Settings, hosting: Hosting) -> Checkpoint:
    """The model of all views. Uploaded files go before a name."""
    if not settings.model_files:
        return named(settings.model, hosting)
    if {"config.json", "adapter_config.json"} <= {upload.name for upload in settings.model_files}:
        raise PackingError(
            "Both a model's config.json and an adapter's adapter_config.json are uploaded. Remove config.json to use "
            "the adapter on the base model that it names, or remove adapter_config.json to use the model."
        )
    uploads = tuple(sorted(settings.model_files, key=lambda upload: upload.name))
    return Checkpoint(UPLOADED, hosting, _copy_folder((uploads, hosting)), uploads)


def named(typed: str, hosting: Hosting) -> Checkpoint:
    name = (typed.strip() if hosting.public else ModelFiles(typed).source) or hosting.model
    checkpoint = Checkpoint(name, hosting)
    if checkpoint.is_tiny:
        require_choice("architecture", name.removeprefix(TINY), ModelFiles.architectures())
    if hosting.public and not checkpoint.is_the_apps_own:
        return replace(checkpoint, copies=_copy_folder(name))
    return replace(checkpoint, version=ModelFiles(name).version())


def _copy_folder(identity: object) -> str:
    """Always the same for one checkpoint, so that a copy that was deleted can be made again in its place."""
    return str(Path(_copies().name, hashlib.sha256(ascii(identity).encode()).hexdigest()))


@cache
def _copies() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="packing-lab-")
