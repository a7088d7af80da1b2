"""Restores the caches before vLLM starts and publishes them once it serves. Neither can fail the start.

An entry, KEY.json, names an archive by its digest and is written after it. Publishers that race write
different archives, and whichever entry lands last is whole.
"""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.staging.cache_dir import cache_directory
from modelstage.staging.destination import refuse_inside
from modelstage.staging.listing import list_tree
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.interface import Store
from modelstage.stores.sources import parse_location
from modelstage.system.environment import variable
from modelstage.system.files import sha256_of
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel, in_thread
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.warm_cache.archive import MAX_ARCHIVE_BYTES, pack, unpack
from modelstage_vllm.warm_cache.key import Facts, differences, gather_facts, key_of

FORMAT = 1
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "CUDA_CACHE_PATH": "cuda",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash_attention",
    "MINFER_FMHA_CACHE_DIR": "fmha",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute_dsl",
    "QUACK_CACHE_DIR": "quack",
    "HUMMING_CACHE_DIR": "humming",
    "TVM_FFI_CACHE_DIR": "tvm_ffi",
}
# These two are kept only on request. The user's own value wins.
_SWITCHES = ("VLLM_ENABLE_STARTUP_PLAN", "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED")
_STORE_TIMEOUT = 10.0
_RESTORE_SECONDS = 120.0
_COMPARED_ENTRIES = 50


@dataclass(frozen=True, kw_only=True)
class Entry:
    """KEY.json: the facts that a cache is for, and the digest of its archive."""

    format: int = FORMAT
    facts: Facts
    sha256: str


class WarmCache:
    """The cache of one start. Without --warm-cache, its methods do nothing."""

    def __init__(self, staged: StagedModel, flags: Flags, options: Options, progress: Progress) -> None:
        if options.warm_cache:  # A mistyped setting is refused, unlike a broken cache.
            self._location = parse_location(options.warm_cache).spellings()[0]
            if source := staged.manifest.location.path:
                refuse_inside(source, self._location.path)
        if options.warm_cache and flags.one_of_several_nodes:
            log.warning("warm_cache_off", why="one node of several cannot start again without a broken cache")
            options = replace(options, warm_cache=None)
        self.environment: dict[str, str] = {}
        """Points vLLM and its compilers at our folder."""
        self._staged = staged
        self._flags = flags
        self._options = options
        self._progress = progress
        self._result: str | None = None

    async def restore(self) -> None:
        if not self._options.warm_cache:
            return
        with self._logging_failures("broken"):
            self._facts = await in_thread(lambda: gather_facts(self._staged, self._flags))
            self._key = key_of(self._facts)
            self._folder = cache_directory(self._options) / "warm" / self._key
            self._folder.mkdir(parents=True, exist_ok=True)
            self.environment = {name: str(self._folder / part) for name, part in _FOLDERS.items()}
            self.environment |= {name: variable(name) or "1" for name in _SWITCHES}
            if overridden := [name for name in _FOLDERS if variable(name)]:
                log.info("warm_cache_overrides", variables=overridden, folder=self._folder)
            async with asyncio.timeout(_RESTORE_SECONDS), self._open() as (store, objects):
                with tempfile.TemporaryDirectory(dir=self._folder.parent, prefix=".") as scratch:
                    await self._restore(store, objects, Path(scratch))

    def discard(self) -> bool:
        """After a failed start: whether a restored cache may be to blame. If so, it is gone now."""
        if suspect := self._result == "hit":
            shutil.rmtree(self._folder, ignore_errors=True)
            self._report("broken")
            log.warning("warm_cache_broken", message="vLLM failed with it, and starts again without.")
        return suspect

    async def publish(self) -> None:
        if not self.environment or self._result == "hit" or self._options.warm_cache_read_only:
            return
        with (
            self._logging_failures("unpublished"),
            tempfile.TemporaryDirectory(dir=self._folder.parent, prefix=".") as scratch,
        ):
            async with self._open() as (store, objects):
                if f"{self._key}.json" in objects and self._result == "miss":
                    log.info("warm_cache_published_by_another", key=self._key)
                    return
                archive, entry = Path(scratch, "archive"), Path(scratch, "entry")
                await in_thread(lambda: pack(self._folder, archive))
                if (size := archive.stat().st_size) > MAX_ARCHIVE_BYTES:
                    raise ValueError(f"the archive has {size} bytes, past the limit of {MAX_ARCHIVE_BYTES}")
                digest = await in_thread(lambda: sha256_of(archive))
                entry.write_bytes(msgspec.json.encode(Entry(facts=self._facts, sha256=digest)))
                await store.write(f"{self._location.prefix}{digest}.tar.gz", archive)
                await store.write(f"{self._location.prefix}{self._key}.json", entry)
            log.info("warm_cache_published", key=self._key, bytes=size)

    async def _restore(self, store: Store, objects: dict[str, StoredObject], scratch: Path) -> None:
        if f"{self._key}.json" not in objects:
            self._report("miss")
            log.info("warm_cache_miss", key=self._key, differs=await self._nearest(store, objects))
            return
        entry = await _read_entry(store, objects[f"{self._key}.json"])
        stored = objects.get(f"{entry.sha256}.tar.gz")
        if entry.facts != self._facts or not stored or not 0 < stored.size <= MAX_ARCHIVE_BYTES:
            raise ValueError("its entry does not fit this start, or names no usable archive")
        # What an earlier run of this very setup left here may be in use, and is at least as warm.
        if not any(self._folder.iterdir()):
            archive, unpacked = scratch / "archive", scratch / "unpacked"
            with archive.open("wb") as file:
                await store.copy(stored, file.write)
            if await in_thread(lambda: sha256_of(archive)) != entry.sha256:
                raise ValueError(f"{stored.key} does not have that digest")
            unpacked.mkdir()
            await in_thread(lambda: unpack(archive, unpacked))
            unpacked.replace(self._folder)
        self._report("hit")
        log.info("warm_cache_hit", key=self._key, bytes=stored.size)

    async def _nearest(self, store: Store, objects: dict[str, StoredObject]) -> list[str]:
        async def compare(stored: StoredObject) -> list[str]:
            try:
                return differences(self._facts, (await _read_entry(store, stored)).facts)
            except (ModelstageError, ValueError):
                return []

        entries = [stored for name, stored in objects.items() if name.endswith(".json")][:_COMPARED_ENTRIES]
        found = await gather_or_cancel(map(compare, entries))
        return min(filter(None, found), key=len, default=["the cache is empty"])

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Store, dict[str, StoredObject]]]:
        """The store, and the cache's objects by name."""
        connection = connection_for(self._location, self._options, self._staged.manifest.connection)
        timeout = min(self._options.timeout, _STORE_TIMEOUT)
        async with open_store(self._location, connection, timeout, self._progress) as store:
            yield store, (await list_tree(store, self._location.prefix, lambda _: "not ours")).objects

    def _report(self, result: str) -> None:
        self._result = result
        self._progress.warm_cache_was(result)

    @contextlib.contextmanager
    def _logging_failures(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report(self._result or outcome)
            log.warning(f"warm_cache_{outcome}", message=str(error) or type(error).__name__)


async def _read_entry(store: Store, stored: StoredObject) -> Entry:
    if stored.size > MIB:
        raise ValueError(f"{stored.key} is too large for an entry")
    entry = msgspec.json.decode(await store.read(stored), type=Entry)
    if entry.format != FORMAT:
        raise ValueError(f"{stored.key} has format {entry.format}, and this modelstage reads {FORMAT}")
    return entry
