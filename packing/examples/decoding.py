"""A binary file -> a stream of text. The file is checked in blocks, so it is never held in memory."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ..errors import Message, PackingError, Remedy

_BLOCK = 1 << 20
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_UNREADABLE = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"%PDF": "a PDF",
    b"\x89PNG": "an image",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}


class _TextView(io.TextIOWrapper):
    def __del__(self) -> None:
        """Leave the file open, since it belongs to the caller."""


def first_bytes(file: IO[bytes], size: int = 4096) -> bytes:
    file.seek(0)
    head = file.read(size)
    file.seek(0)
    return head


def too_large(limit: int) -> PackingError:
    return PackingError(f"The data is larger than {limit / 2**20:,.0f} MB once unpacked. Use a part of it.")


def unzipped(file: IO[bytes], limit: int | None) -> IO[bytes]:
    """The file's content, whether or not it is gzipped. `limit` is the most bytes that it may have."""
    if not first_bytes(file).startswith(b"\x1f\x8b"):
        if limit and file.seek(0, io.SEEK_END) > limit:
            raise too_large(limit)
        return file
    content: Any = gzip.GzipFile(fileobj=file, mode="rb")
    try:
        for _ in _blocks(content):
            if limit and content.tell() > limit:
                raise too_large(limit)
    except (OSError, EOFError, zlib.error) as error:
        raise PackingError(f"The gzip file is damaged or cut short ({error}). Copy it again.") from error
    return content


def decoded(file: IO[bytes], encoding: str | None) -> tuple[IO[str], list[str]]:
    """The file as text with its line breaks unchanged, and a note if the encoding was guessed."""
    head = first_bytes(file)
    for magic, kind in _UNREADABLE.items():
        if head.startswith(magic):
            raise PackingError(f"This file is {kind}. Give JSON Lines, JSON, CSV, Parquet or text, or gzip of one.")
    encoding = encoding or _wide_encoding(head)
    notes: list[str] = []
    if bad_line := _first_invalid_line(file, encoding or "utf-8"):
        if encoding or not _is_western(file) or _first_invalid_line(file, "cp1252"):
            raise PackingError(
                f"Line {bad_line}: the file is not valid {encoding or 'UTF-8'}. Save it as UTF-8.",
                Remedy("encoding", when="To read it as it is"),
            )
        encoding = "cp1252"
        guessed = "The file is not UTF-8, so it was read as Windows-1252. If accents look wrong, save it as UTF-8."
        notes.append(Message(guessed, Remedy("encoding", when="To read it in another way")))
    file.seek(0)
    return _TextView(file, encoding or "utf-8", newline=""), notes


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(_BLOCK):
        yield block


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, known by a byte order mark or by many zero bytes."""
    for mark, name in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return name
    if head.count(0) <= len(head) // 4:
        return None
    return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"


def _first_invalid_line(file: IO[bytes], encoding: str) -> int | None:
    try:
        "".encode(encoding)  # also refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise PackingError(f"Unknown encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(file):
            text = decoder.decode(block)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise PackingError(
                    f"Line {line}: the file holds binary data. Give JSON Lines, JSON, CSV, Parquet or text."
                )
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    except UnicodeError:  # UTF-16 or UTF-32 without a byte order mark
        return line
    return None


def _is_western(file: IO[bytes]) -> bool:
    """Western text has lone accented letters. A run of high bytes is another script, or damaged UTF-8."""
    for block in _blocks(file):
        if re.search(rb"[\x80-\xff]{4}", block) or not block.decode("utf-8", "ignore").isascii():
            return False
    return True
