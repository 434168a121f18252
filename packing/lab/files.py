"""A model's files, and what can be learnt from them without reading its weights."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from ..models.anatomy import context_length
from ..models.checkpoints import (
    as_typed,
    explained,
    is_adapter,
    load_config,
    load_tokenizer,
    parameter_count,
    parse_hub_url,
)
from ..models.random_models import decoder_architectures, shrunk_config

T = TypeVar("T")


@dataclass(frozen=True)
class Architecture:
    name: str  # the config's model_type
    parameters: int
    context: int | None
    is_adapter: bool


class ModelFiles:
    """Those of a Hub id or URL, a folder, or an adapter. `source` is as it was typed."""

    architectures = staticmethod(decoder_architectures)

    def __init__(self, source: str) -> None:
        self.source = as_typed(source)
        if self.source.endswith("config.json") and os.path.isfile(self.source):
            self.source = os.path.dirname(os.path.abspath(self.source))

    def tokenizer(self) -> Any:
        return load_tokenizer(self.source)

    def with_tokenizer(self, function: Callable[[Any], T]) -> T:
        """One call that another process can be given."""
        return function(self.tokenizer())

    @staticmethod
    def saved(tokenizer: Any) -> dict[str, bytes]:
        """The files that `save_pretrained` writes."""
        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = filter(Path.is_file, Path(folder).rglob("*"))
            return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

    def architecture(self) -> Architecture:
        config = load_config(self.source)
        with self.explained():
            parameters = parameter_count(config)
        return Architecture(config.model_type, parameters, context_length(config), is_adapter(self.source))

    def context(self) -> int | None:
        return context_length(load_config(self.source))

    def parameters_when_shrunk(self) -> int:
        config = load_config(self.source)
        with self.explained():
            return parameter_count(shrunk_config(config))

    def lacks_weights(self) -> bool:
        """Whether it is a folder that has none."""
        folder = Path(self.source)
        return folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())

    def version(self) -> str:
        """It changes when a folder is saved again, or the folder of an adapter's base model. Blank for the Hub."""
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self._local_files()]
        return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16] if stamps else ""

    def _local_files(self) -> list[Path]:
        folders, files = [Path(self.source)], []
        with suppress(OSError, ValueError, LookupError, TypeError):  # it is no adapter
            adapter = json.loads((folders[0] / "adapter_config.json").read_bytes())
            folders.append(Path(adapter["base_model_name_or_path"]))
        for folder in folders:
            with suppress(OSError, ValueError):  # it is no folder
                files += sorted(filter(Path.is_file, folder.iterdir()))
        return files

    def on_the_hub(self) -> tuple[str, dict[str, str]]:
        """Its id, and any `revision` and `subfolder` that a URL names."""
        return parse_hub_url(self.source)

    def explained(self) -> AbstractContextManager[None]:
        """Turns whatever fetching or loading it raises into its cause and a fix."""
        return explained(self.source)
