"""Machine code on disk. Each entry is one file that starts with a checksum."""

import hashlib
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from numba.core.caching import FunctionCache

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def _folder() -> Path | None:
    """Where Numba would cache a function of this file; None if it can write nowhere."""
    try:
        return Path(FunctionCache(read).cache_path)
    except RuntimeError:
        return None


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    """None for an entry that is missing or damaged."""
    if (folder := _folder()) is None:
        return None
    try:
        entry = (folder / f"{name}.kernel").read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(name, content) else None


def write(name: str, content: bytes) -> None:
    """A full or read-only disk only means that the next process compiles again."""
    if (folder := _folder()) is None:
        return
    draft = folder / f"{uuid.uuid4().hex}.tmp"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(folder / f"{name}.kernel")
        finally:
            draft.unlink(missing_ok=True)
