"""Settings -> which checkpoint is meant. A checkpoint only describes its files; `admitting` fetches them."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from packing import PackingError
from packing.errors import require_choice
from packing.models.tiny import decoder_architectures

from ..server.hosting import Hosting
from ..state.settings import OWN, Settings
from ..state.uploads import Upload

SMALLEST = "EleutherAI/pythia-70m"
OFFERED = {"distilbert/distilgpt2": "learned positions", SMALLEST: "partial RoPE"}
TINY = "tiny:"  # followed by an architecture: a random model that needs no download
UPLOADED = "your uploaded checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # for the page
    source: str  # for loading: the name again, or the folder of a safe copy
    hosting: Hosting
    uploads: tuple[Upload, ...] = ()
    modified: float = 0.0  # when a folder last changed, so that new weights are loaded anew

    @property
    def is_default(self) -> bool:
        return self.source == self.hosting.model

    @property
    def is_tiny(self) -> bool:
        return self.source.startswith(TINY)

    @property
    def is_copy(self) -> bool:
        return self.source != self.name

    @property
    def is_untrusted(self) -> bool:
        return self.is_copy and self.hosting.public


def chosen(settings: Settings, hosting: Hosting) -> Checkpoint:
    """The model of all views but the Detector."""
    if settings.model == OWN:
        return described(settings.own_checkpoint, settings.own_uploads, hosting)
    if settings.model:
        require_choice("model", settings.model, [hosting.model, *OFFERED])
    return named(settings.model, hosting)


def named(name: str, hosting: Hosting) -> Checkpoint:
    name = name.strip() or hosting.model
    if name.startswith(TINY):
        require_choice("architecture", name.removeprefix(TINY), decoder_architectures())
    if name.startswith(TINY) or name in (hosting.model, *OFFERED):
        return Checkpoint(name, name, hosting)
    if hosting.public:
        return Checkpoint(name, _copy_folder(name), hosting)
    times = [file.stat().st_mtime for file in Path(name).expanduser().glob("*") if file.exists()]
    return Checkpoint(name, name, hosting, modified=max(times, default=0.0))


def described(name: str, uploads: tuple[Upload, ...], hosting: Hosting) -> Checkpoint:
    if not uploads:
        return named(name, hosting)
    if {"config.json", "adapter_config.json"} <= {upload.name for upload in uploads}:
        raise PackingError(
            "Both a model's config.json and an adapter's adapter_config.json are uploaded. Remove config.json to check "
            "the adapter on the base model that it names, or remove adapter_config.json to check the model."
        )
    uploads = tuple(sorted(uploads, key=lambda upload: upload.name))
    return Checkpoint(UPLOADED, _copy_folder((uploads, hosting)), hosting, uploads)


def _copy_folder(identity: object) -> str:
    """Always the same for one checkpoint, so that a copy that was deleted can be made again in its place."""
    return str(Path(_copies().name, hashlib.sha256(ascii(identity).encode()).hexdigest()))


@cache
def _copies() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="packing-lab-")
