"""A staged directory, and modelstage.json, which says what it holds. docs/contract.md has the format."""

import hashlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import UNSET, UnsetType

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.demand import Demands
from modelstage.model.headers import LENGTH_BYTES, Tensor, parse_header
from modelstage.model.layout import Kind
from modelstage.model.listing import StoredObject
from modelstage.model.paths import MANIFEST_NAME, is_ours, is_safe
from modelstage.model.skip_rules import Selection
from modelstage.stores.location import FILE, Connection, Location
from modelstage.stores.sources import parse_location
from modelstage.system.files import sha256_of, try_lock

FORMAT = 3
"""It is that of the earlier releases, 1 and 2, with `release` and `modified`."""
_ONLY_IF_SET = ("revision_alias", "more_aliases", "digest", "signer", "demands")
RESTAGE = "Run `modelstage fetch` again; it repairs the directory."


@dataclass(frozen=True, kw_only=True)
class StagedFile:
    """A file in the staged directory."""

    size: int
    sha256: str
    """Of the file in the directory, and so of a shard's header alone."""
    etag: str
    """Of the object that it came from."""
    modified: float | UnsetType = UNSET
    """That object's time, where its ETag is not known to follow its content."""
    header_only: bool | UnsetType = UNSET
    verified_by: str | UnsetType = UNSET


@dataclass(frozen=True, kw_only=True)
class Shard:
    """An object that is streamed. Its header is staged under the same path."""

    key: str
    size: int
    etag: str
    modified: float | UnsetType = UNSET
    skip: tuple[str, ...] = ()
    """Tensors in it that the index takes from another shard."""
    side: bool = False
    """Not in the index: streamed only for a model that asks for it."""
    sha256: str | UnsetType = UNSET
    """Of the whole object, by the digest list or the signature."""

    @property
    def stored(self) -> StoredObject:
        return StoredObject(self.key, self.size, self.etag, self.modified or 0)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """One whole revision. It holds no secret."""

    format: int = FORMAT
    release: str = "0.2.0 or earlier"
    """Of the modelstage that staged it."""
    source: str
    name: str
    kind: Kind
    revision: str
    bucket: str
    connection: Connection | None
    selection: Selection
    files: dict[str, StagedFile]
    shards: dict[str, Shard]
    borrowed: tuple[str, ...] = ()
    """Files that somebody else had put there with the right content. They are never deleted."""
    revision_alias: str = ""
    more_aliases: tuple[str, ...] = ()
    """Other revisions that satisfy a pin, such as that from before a seal."""
    digest: str | None = None
    signer: str | None = None
    """These two are the fetcher's findings, for people. A server works them out again."""
    demands: Demands = ()

    @property
    def revisions(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.revision, self.revision_alias, *self.more_aliases)))

    def satisfies(self, expected: str | None) -> bool:
        return any(revision.startswith(expected or "") for revision in self.revisions)

    def check_pin(self, expected: str | None, what: object) -> None:
        if not self.satisfies(expected):
            check_revision(self.revision, expected, what)

    @property
    def location(self) -> Location:
        return parse_location(self.source)

    def encode(self) -> bytes:
        members = {name: value for name, value in vars(self).items() if value or name not in _ONLY_IF_SET}
        return msgspec.json.format(msgspec.json.encode(members)) + b"\n"


class _Format(msgspec.Struct):
    """The one member that every format has."""

    format: object


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Format).format
        if version not in range(1, FORMAT + 1):
            raise ModelstageError(
                Reason.MANIFEST_UNSUPPORTED,
                f"{path} has format {version!r}, and this modelstage reads up to {FORMAT}.",
                "Use the same release in the fetcher and the server, or stage into an empty directory.",
            )
        manifest = msgspec.json.decode(data, type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise ModelstageError(
            Reason.NOT_STAGED,
            f"There is no {MANIFEST_NAME} in {folder}.",
            "Stage the model with `modelstage fetch`, and mount the same volume in both containers.",
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise ModelstageError(Reason.STAGE_DAMAGED, f"Cannot read {path}: {error}.", RESTAGE) from None
    if (
        any(not is_safe(name) or is_ours(name) for name in manifest.files)
        or manifest.shards.keys() - manifest.files
    ):
        raise ModelstageError(
            Reason.STAGE_DAMAGED, f"{path} names files that cannot have been staged.", RESTAGE
        )
    if (manifest.connection is None) != manifest.source.startswith(f"{FILE}:"):
        raise ModelstageError(
            Reason.STAGE_DAMAGED, f"The connection in {path} does not fit its source.", RESTAGE
        )
    return manifest


def check_revision(revision: str, expected: str | None, what: object) -> None:
    if expected and not revision.startswith(expected):
        raise ModelstageError(
            Reason.REVISION_MISMATCH,
            f"{what} is at revision {revision}, but {expected} is expected.",
            "Restore the model, or update --expect-revision if the change is meant.",
        )


_WRITER_WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class ShardRead:
    """The tensors to stream from one shard, in file order."""

    shard: Shard
    tensors: list[Tensor]


@dataclass(frozen=True)
class StagedModel:
    """A directory that holds one whole revision. Its files outlive this object."""

    path: Path
    manifest: Manifest
    parsed: dict[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """The tensors of each shard that has been parsed, in msgpack. As objects they would take far more."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "StagedModel":
        """Read the manifest and check every file against it. An update under way is waited for."""
        folder = Path(os.path.abspath(path))
        deadline = time.monotonic() + _WRITER_WAIT_SECONDS
        while (
            os.access(folder, os.R_OK, effective_ids=True) and folder.is_dir() and time.monotonic() < deadline
        ):
            with try_lock(folder, shared=True) as quiet:
                try:
                    return cls.holding(folder, read_manifest(folder))
                except ModelstageError:
                    if quiet:
                        raise
            time.sleep(0.05)
        return cls.holding(folder, read_manifest(folder))

    @classmethod
    def holding(cls, folder: Path, manifest: Manifest) -> "StagedModel":
        """Check every file against this manifest."""
        for name, expected in manifest.files.items():
            if not is_intact(folder / name, expected):
                raise _damaged(folder / name)
        return cls(folder, manifest)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def revision(self) -> str:
        return self.manifest.revision

    @property
    def digest(self) -> str | None:
        return self.manifest.digest

    @property
    def main_shards(self) -> list[str]:
        return [path for path, shard in self.manifest.shards.items() if not shard.side]

    def reads(self, paths: list[str] | None = None) -> list[ShardRead]:
        """What to stream for these shards; by default, the main ones."""
        return [self._read(path) for path in (self.main_shards if paths is None else paths)]

    def content(self, path: str, *, whole: bool = False) -> bytes:
        """Of weights, the header unless `whole`. It is checked again, as the directory may have changed."""
        data = read_intact(self.path / path, self.manifest.files[path], whole=whole)
        if data is None:
            raise _damaged(self.path / path)
        return data

    def _read(self, path: str) -> ShardRead:
        shard = self.manifest.shards[path]
        if path in self.parsed:
            return ShardRead(shard, msgspec.msgpack.decode(self.parsed[path], type=list[Tensor]))
        read = shard_read(path, shard, self.content(path))
        self.parsed[path] = msgspec.msgpack.encode(read.tensors)
        return read


def is_staged(folder: str | os.PathLike[str]) -> bool:
    return os.path.exists(os.path.join(folder, MANIFEST_NAME))


def shard_read(path: str, shard: Shard, header: bytes) -> ShardRead:
    skip = set(shard.skip)
    return ShardRead(shard, [t for t in parse_header(header, shard.size, path) if t.name not in skip])


def is_intact(path: Path, expected: StagedFile) -> bool:
    try:
        return path.is_file() and path.stat().st_size == expected.size and sha256_of(path) == expected.sha256
    except OSError:
        return False


def read_intact(path: Path, expected: StagedFile, *, whole: bool = False) -> bytes | None:
    """The content, if the file is as it was staged. Of weights, only the header unless `whole`."""
    try:
        if not path.is_file() or path.stat().st_size != expected.size:
            return None
        with path.open("rb") as file:
            length = expected.size
            if path.suffix == ".safetensors" and not whole:
                length = min(length, LENGTH_BYTES + int.from_bytes(file.read(LENGTH_BYTES), "little"))
                file.seek(0)
            data = file.read(length)
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(data))
    except OSError:
        return None
    return data if digest.hexdigest() == expected.sha256 else None


def _damaged(path: Path) -> ModelstageError:
    return ModelstageError(
        Reason.STAGE_DAMAGED, f"{path} is missing, unreadable or not what was staged.", RESTAGE
    )
