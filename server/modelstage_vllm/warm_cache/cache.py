"""Restores the caches before vLLM starts and publishes them once it serves. Neither can fail the start.

An entry, KEY.json, names an archive by its digest and is written after it. Publishers that race write
different archives, and whichever entry lands last is whole.
"""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from modelstage.api import cache_directory
from modelstage.errors import ModelstageError
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.s3.uri import is_uri, parse_source
from modelstage.system.environment import variable
from modelstage.system.files import sha256_of
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel, in_thread
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.warm_cache.archive import MAX_ARCHIVE_BYTES, pack, unpack
from modelstage_vllm.warm_cache.key import Facts, differences, gather_facts, key_of
from modelstage_vllm.warm_cache.shelf import Shelf, open_shelf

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
    format: int = FORMAT
    facts: Facts
    sha256: str


class WarmCache:
    def __init__(self, staged: StagedModel, flags: Flags, options: Options, progress: Progress) -> None:
        if options.warm_cache and is_uri(options.warm_cache):
            parse_source(options.warm_cache)  # A mistyped setting is refused, unlike a broken cache.
        if options.warm_cache and flags.one_of_several_nodes:
            log.warning("warm_cache_off", why="one node of several cannot start again without a broken cache")
            options = replace(options, warm_cache=None)
        self.environment: dict[str, str] = {}
        """Points vLLM and its compilers at our folder."""
        self._staged = staged
        self._flags = flags
        self._options = options
        self._progress = progress
        self._restored = False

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
            async with asyncio.timeout(_RESTORE_SECONDS), self._shelf() as shelf:
                with tempfile.TemporaryDirectory(dir=self._folder.parent, prefix=".") as scratch:
                    await self._restore(shelf, Path(scratch))

    def discard(self) -> bool:
        """After a failed start: whether a restored cache may be to blame. If so, it is gone now."""
        suspect, self._restored = self._restored, False
        if suspect:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._progress.record.warm_cache = "broken"
            log.warning("warm_cache_broken", message="vLLM failed with it, and starts again without.")
        return suspect

    async def publish(self) -> None:
        if not self.environment or self._restored or self._options.warm_cache_read_only:
            return
        with (
            self._logging_failures("unpublished"),
            tempfile.TemporaryDirectory(dir=self._folder.parent, prefix=".") as scratch,
        ):
            async with self._shelf() as shelf:
                if f"{self._key}.json" in await shelf.sizes() and self._progress.record.warm_cache == "miss":
                    log.info("warm_cache_published_by_another", key=self._key)
                    return
                archive, entry = Path(scratch, "archive"), Path(scratch, "entry")
                await in_thread(lambda: pack(self._folder, archive))
                if (size := archive.stat().st_size) > MAX_ARCHIVE_BYTES:
                    raise ValueError(f"the archive has {size} bytes, past the limit of {MAX_ARCHIVE_BYTES}")
                digest = await in_thread(lambda: sha256_of(archive))
                entry.write_bytes(msgspec.json.encode(Entry(facts=self._facts, sha256=digest)))
                await shelf.put(f"{digest}.tar.gz", archive)
                await shelf.put(f"{self._key}.json", entry)
            log.info("warm_cache_published", key=self._key, bytes=size)

    async def _restore(self, shelf: Shelf, scratch: Path) -> None:
        sizes = await shelf.sizes()
        if f"{self._key}.json" not in sizes:
            self._progress.record.warm_cache = "miss"
            log.info("warm_cache_miss", key=self._key, differs=await self._nearest(shelf, sizes, scratch))
            return
        entry = await _read_entry(shelf, sizes, f"{self._key}.json", scratch)
        name = f"{entry.sha256}.tar.gz"
        if entry.facts != self._facts or not 0 < sizes.get(name, 0) <= MAX_ARCHIVE_BYTES:
            raise ValueError("its entry does not fit this start, or names no usable archive")
        # What an earlier run of this very setup left here may be in use, and is at least as warm.
        if not any(self._folder.iterdir()):
            archive, unpacked = scratch / "archive", scratch / "unpacked"
            await shelf.get(name, archive)
            if await in_thread(lambda: sha256_of(archive)) != entry.sha256:
                raise ValueError(f"{name} does not have that digest")
            unpacked.mkdir()
            await in_thread(lambda: unpack(archive, unpacked))
            unpacked.replace(self._folder)
        self._restored = True
        self._progress.record.warm_cache = "hit"
        log.info("warm_cache_hit", key=self._key, bytes=sizes[name])

    async def _nearest(self, shelf: Shelf, sizes: dict[str, int], scratch: Path) -> list[str]:
        async def compare(name: str) -> list[str]:
            try:
                return differences(self._facts, (await _read_entry(shelf, sizes, name, scratch)).facts)
            except (ModelstageError, OSError, ValueError):
                return []

        names = [name for name in sizes if name.endswith(".json")][:_COMPARED_ENTRIES]
        return min(
            filter(None, await gather_or_cancel(map(compare, names))), key=len, default=["the cache is empty"]
        )

    def _shelf(self) -> contextlib.AbstractAsyncContextManager[Shelf]:
        timeout = min(self._options.timeout, _STORE_TIMEOUT)
        return open_shelf(
            self._options.warm_cache or "", self._staged.manifest.connection, timeout, self._progress
        )

    @contextlib.contextmanager
    def _logging_failures(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._progress.record.warm_cache = self._progress.record.warm_cache or outcome
            log.warning(f"warm_cache_{outcome}", message=str(error) or type(error).__name__)


async def _read_entry(shelf: Shelf, sizes: dict[str, int], name: str, scratch: Path) -> Entry:
    if sizes[name] > MIB:
        raise ValueError(f"{name} is too large for an entry")
    await shelf.get(name, scratch / name)
    entry = msgspec.json.decode((scratch / name).read_bytes(), type=Entry)
    if entry.format != FORMAT:
        raise ValueError(f"{name} has format {entry.format}, and this modelstage reads format {FORMAT}")
    return entry
