"""A file that a visitor chose. The browser holds a small one whole; a large one waits on the server for an hour."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradio.utils import get_upload_folder

from packing.lab import PackingError

_STORED_ID = re.compile(r"\w+/[^/\\\0]+", re.ASCII)


@dataclass(frozen=True)
class Upload:
    name: str
    size: int
    id: str = (
        ""  # of a large file: its place in Gradio's upload folder, under a random name that only its visitor knows
    )
    content: str = ""  # of a small file: its bytes in base64

    def path(self) -> Path:
        path = Path(get_upload_folder(), self.id)
        if not _STORED_ID.fullmatch(self.id) or len(self.id) > 320 or not path.is_file():
            raise Expired(self)
        return path

    def stored_size(self) -> int:
        """Measured here, since `size` is only what the browser says."""
        return self.path().stat().st_size if self.id else len(self.read())

    def delete(self) -> None:
        with suppress(Expired):
            (path := self.path()).unlink(missing_ok=True)
            with suppress(OSError):  # another visitor has uploaded the same content
                path.parent.rmdir()

    def read(self) -> bytes:
        if self.id:
            return self.path().read_bytes()
        try:
            return base64.b64decode(self.content)
        except ValueError:
            raise Expired(self) from None


class Expired(PackingError):
    def __init__(self, upload: Upload) -> None:
        super().__init__(f"The server no longer has {upload.name}: it keeps an upload for an hour. Upload it again.")
        self.upload = upload
