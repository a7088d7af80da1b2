"""A staged directory as one entry of the node cache: the manifest, the small files and the shards' headers.

The entry is named after its manifest and after what was asked of which store. Its files are cut into pieces
like a shard's, so they are claimed, checked, counted and evicted in the same way.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from modelstage.manifest import Manifest, read_manifest
from modelstage.model.listing import StoredObject
from modelstage.model.paths import MANIFEST_NAME
from modelstage.model.skip_rules import Selection
from modelstage.pieces.cache import NodeCache, room_for
from modelstage.pieces.folder import State, Writer
from modelstage.pieces.layout import LARGEST_PIECE, SUFFIX, Piece, identity_of, shard_entries, size_in
from modelstage.staged import StagedModel
from modelstage.stores.connection import Connection
from modelstage.system.files import PRIVATE_FILE, add_permissions, make_folder, write_whole
from modelstage.system.sizes import MIB

_MANIFEST = "manifest"
_CONFIRMED = ".confirmed"  # Written anew whenever the store is seen to hold this revision.
_LARGEST_MANIFEST = 256 * MIB


def origin_of(source: str, connection: Connection, selection: Selection, kind: str) -> str:
    """Without the region, which only an answer from the store would correct."""
    choices = msgspec.json.encode(selection, order="sorted").decode()
    return identity_of(connection.endpoint, source, choices, kind == "tokenizer")


def keep_copy(cache: NodeCache, staged: StagedModel) -> bool:
    """Write what is missing or damaged. False if there is no room. Raises OSError if a write fails."""
    manifest = staged.manifest
    assert manifest.connection
    # What is one pod's own is left out, so that all share an entry.
    connection = dataclasses.replace(manifest.connection, ca="")
    data = dataclasses.replace(manifest, connection=connection, demands=(), borrowed=()).encode()
    origin = origin_of(manifest.source, connection, manifest.selection, manifest.kind)
    entry = f"{hashlib.sha256(data).hexdigest()[:32]}.{origin}"
    pieces, last = _pieces_of(entry, manifest), _piece(entry, _MANIFEST, 0, len(data))
    # With its shards, which must not be evicted to make room for it.
    cache.hold([entry, *shard_entries(manifest)])
    needed = room_for([*(piece.size for each in pieces.values() for piece in each), last.size, 0])
    has_room = cache.reserve({entry: needed}, whole=True).get(entry) == needed

    def keep(piece: Piece, path: Path | None) -> bool:
        if cache.is_sound(piece):
            return True
        if has_room and cache.look(piece) is State.MISSING and (claim := cache.claim(piece)):
            with contextlib.closing(claim):
                claim.write(_part_of(path, piece) if path else data)
                claim.seal(Writer.PREFETCHER)
        return has_room

    if not (
        all(keep(p, staged.path / path) for path, each in pieces.items() for p in each) and keep(last, None)
    ):
        return False
    if has_room:
        write_whole(cache.path / entry / _CONFIRMED, b"", mode=PRIVATE_FILE)
    return True


def find_copies(cache: NodeCache, origin: str) -> list[str]:
    """The entries of its revisions. The one that the store was last seen to hold comes first."""
    confirmed = {}
    for note in cache.path.glob(f"*.{origin}/{_CONFIRMED}"):
        with contextlib.suppress(OSError):
            confirmed[note.parent.name] = note.stat().st_mtime_ns
    return sorted(confirmed, key=confirmed.__getitem__, reverse=True)


def unpack_manifest(cache: NodeCache, entry: str, folder: Path) -> Manifest:
    """Raises OSError or ModelstageError if it is missing or damaged. Nothing in it is to be believed yet."""
    names = (name for name in cache.names_in([entry]) if name.startswith(f"{entry}-{_MANIFEST}."))
    size = size_in(next(names, ""))
    if not size or size > _LARGEST_MANIFEST:
        raise OSError(f"{entry} has no manifest")
    make_folder(folder)
    write_whole(folder / MANIFEST_NAME, cache.read(_piece(entry, _MANIFEST, 0, size)))
    return read_manifest(folder)


def unpack_files(cache: NodeCache, entry: str, manifest: Manifest, folder: Path) -> None:
    """Raises OSError if one is missing or damaged."""
    for path, pieces in _pieces_of(entry, manifest).items():
        make_folder((folder / path).parent)
        with (folder / path).open("xb") as file:
            for piece in pieces:
                file.write(cache.read(piece))
            file.flush()
            os.fsync(file.fileno())
        add_permissions(folder / path)


def _pieces_of(entry: str, manifest: Manifest) -> dict[str, list[Piece]]:
    def cut(number: int, size: int) -> Iterator[Piece]:
        for at in range(0, size, LARGEST_PIECE):
            yield _piece(entry, str(number), at, min(LARGEST_PIECE, size - at))

    return {path: list(cut(n, file.size)) for n, (path, file) in enumerate(manifest.files.items())}


def _piece(entry: str, file: str, offset: int, size: int) -> Piece:
    return Piece(StoredObject(file, size, ""), offset, size, f"{entry}-{file}.{offset}-{size}{SUFFIX}")


def _part_of(path: Path, piece: Piece) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), piece.size, piece.offset)
