"""What a visitor named or uploaded -> a checkpoint that the app may load."""

import re
import shutil
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub as hub

from packing import PackingError
from packing.errors import require_choice
from packing.models.checkpoints import explained
from packing.models.tiny import decoder_architectures

from ..server.hosting import Hosting
from ..state.settings import Settings
from .holding import OFFERED, TINY, Checkpoint, default
from .safe_copy import Files, is_wanted, vet

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MOST_KEPT = 3
_kept: dict[Hashable, TemporaryDirectory[str]] = {}  # vetted copies, oldest first
_keeping = threading.Lock()


def admit(settings: Settings, hosting: Hosting) -> Checkpoint:
    name = (settings.checkpoint or "").strip()
    if settings.uploads:
        uploads = tuple(sorted(map(str, settings.uploads)))
        return _vetted("your uploaded checkpoint", uploads, lambda: _uploaded(uploads), hosting)
    if name in ("", hosting.model):
        return default(hosting)
    if name.startswith(TINY):
        require_choice("architecture", name.removeprefix(TINY), decoder_architectures())
    if name.startswith(TINY) or name in OFFERED:
        return Checkpoint(name, name)
    if hosting.public:
        return _vetted(name, name, lambda: _on_hub(name), hosting)
    stamps = [file.stat().st_mtime for file in Path(name).expanduser().glob("*") if file.exists()]
    return Checkpoint(name, name, stamp=max(stamps, default=0.0))


def _vetted(name: str, key: Hashable, files: Callable[[], Files], hosting: Hosting) -> Checkpoint:
    def base(source: str, folder: Path) -> str:
        """What an adapter should name as its base model."""
        if not hosting.public or source in (hosting.model, *OFFERED):
            return source
        vet(_on_hub(source), folder, hosting, None)
        return str(folder)

    with _keeping:
        if key not in _kept:
            folder = TemporaryDirectory(prefix="packing-lab-")
            try:
                with explained(name):
                    vet(files(), Path(folder.name), hosting, base)
            except PackingError as error:
                folder.cleanup()
                raise PackingError(str(error).replace(folder.name, name)) from None
            _kept[key] = folder
        _kept[key] = _kept.pop(key)
        while len(_kept) > _MOST_KEPT:
            _kept.pop(next(iter(_kept))).cleanup()
        return Checkpoint(name, _kept[key].name, stranger=hosting.public)


def _uploaded(paths: Sequence[str]) -> Files:
    files = {Path(path).name: Path(path) for path in paths}
    if not all(file.exists() for file in files.values()):
        raise PackingError("The uploaded files have expired. Upload them again.")
    return Files({name: file.stat().st_size for name, file in files.items()}, lambda n, to: shutil.copy(files[n], to))


def _on_hub(name: str) -> Files:
    """Without the owner's token or cache, and at one commit, so that what is fetched is what was measured."""
    if not _HUB_ID.fullmatch(name) or ".." in name:
        raise PackingError("This server takes a public model's id, such as distilbert/distilgpt2, or uploaded files.")
    api = hub.HfApi(token=False)
    about = api.model_info(name, files_metadata=True)

    def size(file: str) -> int:
        return int(api.get_hf_file_metadata(url=hub.hf_hub_url(name, file, revision=about.sha)).size or 2**60)

    def fetch(file: str, folder: Path) -> None:
        api.hf_hub_download(name, file, revision=about.sha, local_dir=folder, cache_dir=folder / ".cache")

    wanted = [file for file in about.siblings or () if is_wanted(file.rfilename)][:200]
    return Files({file.rfilename: file.size or size(file.rfilename) for file in wanted}, fetch)
