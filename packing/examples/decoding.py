"""A binary file -> a stream of text, and the limits on its size. It is read in blocks, and never held in memory."""

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from typing import IO, Any

from charset_normalizer import from_bytes

from ..core.errors import Message, PackingError, Remedy

LARGEST_EXAMPLE = 16 << 20  # characters, or about four million tokens; a long agent trace has a tenth of that
_BLOCK = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WIDE_WITHOUT_A_MARK = ["utf_16_le", "utf_16_be"]  # offered for any file, they would win on short ones in UTF-8
_MOST_MESS = 0.5  # on charset_normalizer's scale; another script that is read as Windows-1252 has more
_NOT_ASCII = bytes(range(128, 256))
_GUESSED = Message(
    "The file is not UTF-8, so it was read as Windows-1252. If accents look wrong, save it as UTF-8.",
    Remedy("encoding", when="To read it in another way"),
)


class _TextView(io.TextIOWrapper):
    def __del__(self) -> None:
        """Leave the file open, since it belongs to the caller."""


def oversized(place: str) -> PackingError:
    return PackingError(f"{place}: the example has over {LARGEST_EXAMPLE:,} characters. Split it, or remove it.")


def require_within(size: int, limit: int | None) -> None:
    if limit and size > limit:
        raise PackingError(f"The data is larger than {limit / 2**20:,.0f} MB once unpacked. Use a part of it.")


def unzipped(file: IO[bytes], limit: int | None) -> IO[bytes]:
    """The file's content, whether or not it is gzipped. `limit` is the most bytes that it may have."""
    if not next(blocks(file), b"").startswith(b"\x1f\x8b"):
        require_within(file.seek(0, io.SEEK_END), limit)
        return file
    file.seek(0)
    content: Any = gzip.GzipFile(fileobj=file, mode="rb")
    try:
        for _ in blocks(content):
            require_within(content.tell(), limit)
    except (OSError, EOFError, zlib.error) as error:
        raise PackingError(f"The gzip file is damaged or cut short ({error}). Copy it again.") from error
    return content


def decoded(file: IO[bytes], encoding: str | None) -> tuple[io.TextIOWrapper, list[str]]:
    """The file as text with its line breaks unchanged, and a note if the encoding was guessed."""
    chosen = encoding or _encoding_of(file)
    _require_text(file, chosen)
    file.seek(0)
    return _TextView(file, chosen, newline=""), [_GUESSED] * (chosen == "cp1252" and not encoding)


def blocks(file: IO[bytes], size: int = _BLOCK) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(size), b"")


def _encoding_of(file: IO[bytes]) -> str:
    """By the first block that is not plain ASCII, without a character that its end may cut."""
    block = next((block for block in blocks(file) if b"\0" in block or not block.isascii()), b"")
    is_wide = b"\0" in block
    sample = block if is_wide or not file.read(1) else block.rstrip(_NOT_ASCII)
    names = _ENCODINGS + _WIDE_WITHOUT_A_MARK * is_wide
    matches = from_bytes(sample, cp_isolation=names, threshold=math.inf, preemptive_behaviour=False)
    is_utf8 = not is_wide and any(match.encoding == "utf_8" for match in matches)  # however odd its text
    best = matches.best()
    return "UTF-8" if is_utf8 or not best or (best.chaos > _MOST_MESS and not is_wide) else best.encoding


def _require_text(file: IO[bytes], encoding: str) -> None:
    line = 1
    try:
        "".encode(encoding)  # also refuses codecs that are not for text, such as hex
        decoder = codecs.getincrementaldecoder(encoding)()
        for block in blocks(file, _BLOCK):
            text, binary, _ = decoder.decode(block).partition("\0")
            line += text.count("\n")
            if binary:
                raise PackingError(f"Line {line}: the file holds binary data. Give JSON, CSV, Parquet, Excel or text.")
        decoder.decode(b"", final=True)
    except LookupError:
        raise PackingError(f"Unknown encoding {encoding!r}. Use a name such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        cause = f"Line {line}: the file is not valid {encoding}. Save it as UTF-8."
        raise PackingError(cause, Remedy("encoding", when="To read it as it is")) from None
