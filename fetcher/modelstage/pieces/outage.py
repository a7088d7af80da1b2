"""Whether the store is down, and what the node cache keeps so that a start can then do without it.

That is the store's checksums, and the staged directory as one entry: the manifest, the small files and the
shards' headers. The entry is named after its manifest and after what was asked of which store. Its files are
cut into pieces like a shard's, so they are claimed, checked, counted and evicted in the same way.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import re
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError
from modelstage.integrity.checks import CRCS, Check
from modelstage.integrity.evidence import Evidence
from modelstage.model.listing import StoredObject
from modelstage.model.paths import MANIFEST_NAME
from modelstage.model.skip_rules import Selection
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.folder import State
from modelstage.pieces.layout import (
    LARGEST_PIECE,
    SUFFIX,
    Piece,
    every_tensor,
    identity_of,
    shard_entries,
    shards_with,
    size_in,
    tensors_of,
)
from modelstage.pieces.room import room_for
from modelstage.proof import Proof
from modelstage.staged import Manifest, StagedModel, read_manifest
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.status.records import Stages
from modelstage.stores.interface import Store
from modelstage.stores.location import Connection
from modelstage.system.files import PRIVATE_FILE, add_permissions, make_folder, try_to_remove, write_whole
from modelstage.system.sizes import MIB
from modelstage.system.tasks import cancel

_MANIFEST = "manifest"
_CONFIRMED = ".confirmed"  # Written anew whenever the store is seen to hold this revision.
_LARGEST_MANIFEST = 256 * MIB
_SECONDS = 3.0
_TICK = 0.1
# An empty file's name holds a shard's checksum, so it is written whole or not at all. The 1 is its format.
_CHECKSUM = re.compile(rf"\.checksum-1\.({'|'.join(CRCS)}|sha256)\.((?:[0-9a-f]{{2}})+)\.(\d+)")


def is_outage(error: ModelstageError, store: Store) -> bool:
    """A store that throttles has answered, and may hold another revision by now."""
    return error.reason.transient and not store.answering


async def outage_cause(request: Awaitable[object], store: Store) -> str | None:
    """None once the store has answered, however slowly. A refusal is raised."""
    answer, began = asyncio.ensure_future(request), time.monotonic()
    try:
        while not (await asyncio.wait([answer], timeout=_TICK))[0]:
            failure = store.progress.snapshot().failure
            lasting = time.monotonic() - began > _SECONDS
            if lasting and failure and began <= failure.at and is_outage(failure.error, store):
                return failure.problem
        answer.result()
        return None
    except ModelstageError as error:
        if not is_outage(error, store):
            raise
        return error.problem
    finally:
        await cancel(answer)


def report_outage(source: str, cause: str, progress: Progress) -> None:
    progress.went_on_in_outage()
    message = "The store is unreachable, so the model comes from the node cache, unchecked for changes."
    log.warning("store_outage", source=source, cause=cause, message=message)


def missing_bytes(cache: NodeCache, proof: Proof, stages: Stages | None) -> int:
    """Of the main shards' tensors, or of those of these pipeline stages. It holds their shards."""
    evidence = proof.evidence if proof.policy.verify else None
    found = shards_with(proof, tensors_of(proof.staged, stages) or every_tensor)
    shards = [needed_offline(cache, evidence, pieces, wanted) for pieces, wanted in found]
    cache.hold([wanted[0].identity for wanted in shards])
    cache.share(pieces := [piece for wanted in shards for piece in wanted])
    return sum(piece.size for piece in pieces if not cache.has(piece))


def needed_offline(
    cache: NodeCache, evidence: Evidence | None, pieces: list[Piece], wanted: list[Piece]
) -> list[Piece]:
    """Of one shard. A signature or the store's checksum needs all of it. Without `evidence`, nothing does."""
    is_checked_whole = (
        evidence and not pieces[0].checks and (evidence.method or kept_checksum(cache, pieces[0]))
    )
    return pieces if is_checked_whole else wanted


async def store_checksum(store: Store, cache: NodeCache | None, piece: Piece, offline: bool) -> Check | None:
    """Of this piece's shard. The cache keeps it, so that the bytes get the same check in an outage."""
    if offline and cache:
        return kept_checksum(cache, piece)
    if (check := (await store.checksum(piece.stored)).crc) and cache:
        with contextlib.suppress(OSError):  # Then no piece can be written there either.
            _checksum_file(cache, piece, check).touch(PRIVATE_FILE)
    return check


def forget_checksum(cache: NodeCache, piece: Piece, check: Check) -> None:
    """It has turned out to be unusable, which a start in an outage could not ask the store."""
    try_to_remove(_checksum_file(cache, piece, check))


def _checksum_file(cache: NodeCache, piece: Piece, check: Check) -> Path:
    name = f".checksum-1.{check.algorithm}.{check.value.hex()}.{check.part_size}"
    return cache.path / piece.identity / name


def kept_checksum(cache: NodeCache, piece: Piece) -> Check | None:
    for name in sorted(cache.names_in([piece.identity])):
        if found := _CHECKSUM.fullmatch(name):
            return Check(0, piece.stored.size, found[1], bytes.fromhex(found[2]), int(found[3]))
    return None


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
                claim.seal()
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
