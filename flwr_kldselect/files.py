"""Reading the text files that users save, and writing files safely."""

import codecs
import glob
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file, readable by its owner only, that becomes ``path`` on success.

    With ``replace=False``, raise ``FileExistsError`` if another writer came first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".draft")
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            os.replace(draft, path)
        else:
            os.link(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Remove what a killed ``atomic_write`` left. Only for the holder of the path's lock."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.????????.draft"):
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a path against other processes and threads, or raise ``BlockingIOError``."""
    lock = path.with_name(f".{path.name}.lock")
    # The system frees the lock when its process is killed. The file alone means nothing.
    with lock.open("ab") as file:
        if sys.platform == "win32":
            import msvcrt

            try:
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            except PermissionError:
                raise BlockingIOError from None
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (lock.exists() and os.path.samestat(os.fstat(file.fileno()), lock.stat())):
            raise BlockingIOError  # its holder has removed it meanwhile
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file
                lock.unlink()


def read_text(path: Path) -> str:
    """Return a text file as editors and spreadsheets save it, with plain newlines."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:64]:
        is_little = data[1:64:2].count(0) > data[0:64:2].count(0)
        encodings = ["utf-16-le" if is_little else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if "\0" not in text and not data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError("this is not a text file. From a spreadsheet, save it as CSV")


def slug(name: str) -> str:
    """Return a name as a safe file name."""
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-.") or "unnamed"
