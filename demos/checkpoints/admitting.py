"""Bringing a visitor's checkpoint onto this server's disk, as a safe copy, for as long as it is needed."""

import re
import shutil
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub

from packing.lab import ModelFiles, PackingError

from ..state.uploads import Upload
from .checkpoint import OFFERED, Checkpoint
from .safe_copy import Files, is_wanted, make_safe_copy

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_HUB_SECONDS = 10
_MOST_KEPT = {"weights": 3, "tokenizer": 16, "config": 16}


@dataclass
class _Copy:
    users: int = 0
    is_made: bool = False
    is_forgotten: bool = False  # so it goes once its last user has finished
    making: threading.Lock = field(default_factory=threading.Lock)  # so a slow download holds up no other copy


_copies: dict[Checkpoint, _Copy] = {}  # least recently used first
_bookkeeping = threading.Lock()


@contextmanager
def on_disk(checkpoint: Checkpoint | None) -> Iterator[None]:
    """Within the block, `checkpoint.source` can be loaded. A copy that made room for others is made again."""
    if checkpoint is None or not checkpoint.is_copy:
        yield
        return
    with _bookkeeping:
        copy = _copies[checkpoint] = _copies.pop(checkpoint, _Copy())
        copy.users += 1
    try:
        with copy.making:
            if not copy.is_made:
                _make(checkpoint)
                copy.is_made = True
        yield
    finally:
        with _bookkeeping:
            copy.users -= 1
            _delete_unneeded()


def forget(upload_ids: Collection[str]) -> None:
    with _bookkeeping:
        for checkpoint, copy in _copies.items():
            copy.is_forgotten |= any(upload.id in upload_ids for upload in checkpoint.uploads)
        _delete_unneeded()


def files_of(checkpoint: Checkpoint) -> Files:
    with ModelFiles(checkpoint.name).explained():
        return _uploaded(checkpoint.uploads) if checkpoint.uploads else _on_hub(checkpoint.name)


def _delete_unneeded() -> None:
    usable = [checkpoint for checkpoint, copy in _copies.items() if copy.is_made and not copy.is_forgotten]
    newest = [each for part, most in _MOST_KEPT.items() for each in [c for c in usable if c.part == part][-most:]]
    for checkpoint, copy in list(_copies.items()):
        if not copy.users and checkpoint not in newest:
            del _copies[checkpoint]
            shutil.rmtree(checkpoint.source, ignore_errors=True)


def _make(checkpoint: Checkpoint) -> None:
    hosting = checkpoint.hosting

    def admit_base(name: str, folder: Path) -> str:
        if not hosting.public or name in (hosting.model, *OFFERED):
            return name
        try:
            with ModelFiles(name).explained():
                make_safe_copy(_on_hub(name), checkpoint.part, folder, hosting, None)
        except PackingError as error:
            why = "It is no open model on the Hub." if error.__cause__ else error.message.cause
            base = f"This adapter's base model, {name:.100}, which its adapter_config.json names, cannot be used."
            raise PackingError(f"{base} {why}") from None
        return str(folder)

    with ModelFiles(checkpoint.name).explained():
        make_safe_copy(files_of(checkpoint), checkpoint.part, Path(checkpoint.source), hosting, admit_base)


def _uploaded(uploads: Sequence[Upload]) -> Files:
    paths = {upload.name: upload.path() for upload in uploads}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    return Files(sizes, lambda name, folder: shutil.copy(paths[name], folder / name))


def _on_hub(source: str) -> Files:
    """Uses neither the owner's token nor their cache. All files come from the commit whose sizes were checked."""
    name, where = ModelFiles(source).on_the_hub()
    if not _HUB_ID.fullmatch(name) or ".." in name:
        raise PackingError("This server takes a public model's id, such as distilbert/distilgpt2, or uploaded files.")
    api = hub.HfApi(token=False)
    about = api.model_info(name, revision=where.get("revision"), files_metadata=True, timeout=_HUB_SECONDS)
    prefix = f"{where['subfolder']}/" if "subfolder" in where else ""

    def size(file: str) -> int:
        url = hub.hf_hub_url(name, prefix + file, revision=about.sha)
        return int(api.get_hf_file_metadata(url=url, timeout=_HUB_SECONDS).size or 2**60)

    def fetch(file: str, folder: Path) -> None:
        cache = folder / ".cache"
        downloaded = api.hf_hub_download(name, prefix + file, revision=about.sha, local_dir=folder, cache_dir=cache)
        Path(downloaded).replace(folder / file)  # out of its subfolder

    inside = [file for file in about.siblings or () if file.rfilename.startswith(prefix)]
    listed = {file.rfilename.removeprefix(prefix): file.size for file in inside}
    wanted = list(filter(is_wanted, listed))[:200]
    return Files({file: listed[file] or size(file) for file in wanted}, fetch)
