"""Reading a staged directory."""

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.manifest import RESTAGE, Manifest, Shard, StagedFile, read_manifest
from modelstage.model.headers import LENGTH_BYTES, Tensor, parse_header
from modelstage.model.paths import MANIFEST_NAME
from modelstage.system.files import sha256_of, try_lock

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
                    return cls._verified(folder)
                except ModelstageError:
                    if quiet:
                        raise
            time.sleep(0.05)
        return cls._verified(folder)

    @classmethod
    def _verified(cls, folder: Path) -> "StagedModel":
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
        return shard_read(path, self.manifest.shards[path], self.content(path))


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
