"""A folder of files, a saved dataset or a dataset on the Hub -> records."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import PackingError, brief, count, errors_at, require_choice
from .formats import Options, Records, from_file
from .tables import records_of

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|feather|xlsx|gz)$", re.IGNORECASE)


def from_dataset(path: Path, split: str | None, options: Options) -> Records:
    name = path.as_posix()
    could_be_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _DATA_FILE.search(name)
    if not path.is_dir() and (not could_be_on_hub or path.parent.is_dir()):
        raise PackingError(f"There is no file or folder at {name}. A dataset on the Hub is named owner/name.")
    import datasets

    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if path.is_dir() and not is_saved:
        return _from_folder(path, split, options)
    with _loading(path):
        loaded: Any = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name)
    if isinstance(loaded, dict):
        loaded = loaded[split := _chosen(split, loaded)]
    if not is_saved and loaded.info.builder_name == "csv":  # pandas has retyped its cells, so that 007 became 7
        as_text = datasets.Features(dict.fromkeys(loaded.column_names, datasets.Value("string")))
        loaded = datasets.load_dataset(name, split=split, features=as_text, na_filter=False)
    batches = (batch for table in loaded.with_format("arrow").iter(256) for batch in table.to_batches())
    return Records(f"a dataset (split {split})" if split else "a dataset", records_of(batches), size=len(loaded))


def _from_folder(folder: Path, split: str | None, options: Options) -> Records:
    """`datasets` says which files make a split. Each is then read as it would be by itself."""
    import datasets

    with _loading(folder):
        splits = datasets.load_dataset_builder(folder.as_posix()).config.data_files
    split = _chosen(split, splits)
    files = [Path(file) for file in splits[split]]
    read = {file.resolve() for file in files}
    unread = sorted(f.name for f in folder.rglob("*") if _DATA_FILE.search(f.name) and f.resolve() not in read)
    notes = [f"Left out {count(len(unread), 'file')} of the folder: {', '.join(unread):.300}."] if unread else []

    def items() -> Iterator[tuple[str, Any]]:
        for path in _unpacked(files):
            with path.open("rb") as file, errors_at(path.name):
                records = from_file(file, path.name, options)
                yield from ((f"{place} of {path.name}", record) for place, record in records.items)
            notes.extend(note for note in records.notes if note not in notes)

    return Records(f"a dataset (split {split})", items(), notes)


def _unpacked(files: list[Path]) -> Iterator[Path]:
    """Archives, and compression other than gzip, go through the cache of `datasets`."""
    import datasets

    for file in files:
        if _DATA_FILE.search(file.name):
            yield file
        else:
            manager = datasets.DownloadManager()
            yield from map(Path, manager.iter_files(manager.extract(str(file))))


def _chosen(split: str | None, splits: Any) -> str:
    split = split or (str(next(iter(splits))) if len(splits) == 1 else "train")
    require_choice("split", split, [str(name) for name in splits])
    return split


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, the network and each file builder raise their own
        where = "a folder of data" if path.is_dir() else "a local file, nor a dataset that the Hub would give"
        raise PackingError(
            f"{path.as_posix()} is not {where} ({brief(error)}). Check the name and your access."
        ) from error
