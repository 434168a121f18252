"""Whether the app is public, and the limits that follow from that."""

import ipaddress
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB = 1 << 20
PASTE_CHARACTERS = 1_000_000  # also the most for one example of a file
TURNS = 500  # in one conversation: with some templates, labelling it renders it once for each turn
CAPACITY = 32_768
QUEUE = 256
LINK_BYTES = 100 * 1024  # of examples in a link. A file up to this size is also kept in the browser, not on the server.
_LIMIT_MEMORY = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))"


@dataclass(frozen=True)
class Hosting:
    public: bool = False
    model: str = DEFAULT_MODEL
    share: bool = False  # Gradio opens a public link
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.share:  # whoever has the link is a stranger
            object.__setattr__(self, "public", True)

    @property
    def address(self) -> str | None:
        """Of a Space's page on the Hub. Links lead there, because only in its frame do visitors count as logged in."""
        space = os.environ.get("SPACE_ID")
        return f"https://huggingface.co/spaces/{space}" if space else None

    @property
    def data_bytes(self) -> int:
        """Of an uploaded file of examples, after decompression."""
        return (25 if self.public else 500) * MB

    @property
    def checkpoint_bytes(self) -> int:
        """Of a checkpoint's files together. On the owner's machine this binds uploads only."""
        return (3_500 if self.public else 64_000) * MB

    @property
    def parameters(self) -> float:
        return 1.8e9 if self.public else float("inf")

    @property
    def stored_bytes(self) -> int:
        """Of all visitors' uploads together."""
        return 3 * self.checkpoint_bytes


def is_public(environment: Mapping[str, str]) -> bool:
    """Whether anyone but the owner may be able to reach the app."""
    host = environment.get("GRADIO_SERVER_NAME", "localhost")
    try:
        local = host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        local = False
    signs = ("SPACE_ID", "GRADIO_SHARE", "GRADIO_ROOT_PATH", "PACKING_LAB_PUBLIC")
    return not local or any(environment.get(name, "").lower() not in ("", "0", "false") for name in signs)


@cache
def can_limit_memory() -> bool:
    """Whether a child process can limit its memory. On Windows it cannot."""
    return subprocess.run([sys.executable, "-c", _LIMIT_MEMORY], capture_output=True).returncode == 0


def on_zero_gpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
