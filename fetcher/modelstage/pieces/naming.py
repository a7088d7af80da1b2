"""The buffer's layout: one file for each piece of a shard, named for the object's version and the offset.

A piece appears whole, by a rename, and is never changed. So a reader needs no lock and no index, and a
piece of another revision is simply never asked for.
"""

import hashlib
import os
from pathlib import Path

from modelstage.model.listing import StoredObject
from modelstage.system.files import TEMPORARY_FILES
from modelstage.system.sizes import MIB

PIECE = 4 * MIB
SUFFIX = ".piece"


def piece_name(stored: StoredObject, offset: int) -> str:
    """The name of the piece that holds this byte."""
    version = hashlib.sha256(f"{stored.key}\0{stored.size}\0{stored.etag}".encode()).hexdigest()[:32]
    return f"{version}-{offset // PIECE}{SUFFIX}"


def pieces_in(folder: Path | None) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name.endswith(SUFFIX)} if folder else set()
    except OSError:
        return set()


def remove_pieces(folder: Path, *, keep: set[str]) -> None:
    """Half-written ones too, so the caller must hold the folder's lock."""
    for path in [
        *(folder / name for name in pieces_in(folder) - keep),
        *folder.glob(TEMPORARY_FILES),
    ]:
        path.unlink(missing_ok=True)


def buffered_bytes(pieces: set[str], stored: StoredObject, offset: int, size: int) -> int:
    """How many bytes at the start of this range are in the buffer."""
    at = offset
    while pieces and at < offset + size and piece_name(stored, at) in pieces:
        at += PIECE - at % PIECE
    return min(at - offset, size)
