"""Restores the caches before vLLM starts and publishes them once it serves. Neither can fail the start.

An entry, KEY.json, names an archive by its digest and is written after it. Publishers that race write
different archives, and whichever entry lands last is whole.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError, Reason
from modelstage.model.listing import StoredObject
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.staged import StagedModel
from modelstage.staging.destination import cache_directory, refuse_inside
from modelstage.staging.listing import list_tree
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.interface import Store
from modelstage.stores.retry import call_with_deadline
from modelstage.stores.sources import parse_location
from modelstage.system.environment import variable
from modelstage.system.files import sha256_of, temporary_folder
from modelstage.system.sizes import GIB
from modelstage.system.tasks import in_stoppable_thread, in_thread
from modelstage_vllm.engine.flags import Flags
from modelstage_vllm.warm_cache import entries
from modelstage_vllm.warm_cache.folder import SCRATCH_PREFIX, CacheFolder, UnusableError, pack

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
_MAX_ARCHIVE_BYTES = 4 * GIB
_STORE_TIMEOUT = 10.0
_OUTAGE_TIMEOUT = 1.0  # The model's store is down, and this is in the same one.
_RESTORE_SECONDS = 120.0
_HOW_TO_PUBLISH = "To publish an entry, start one trusted server with --no-warm-cache-read-only."
_HOW_TO_SIGN = "Publish with --sign-key, and give this server its public key as --signed-by."


class WarmCache:
    """The cache of one start. Without --warm-cache, its methods do nothing."""

    def __init__(self, staged: StagedModel, flags: Flags, options: Options, progress: Progress) -> None:
        if options.warm_cache_read_only:
            options = replace(options, sign_key=None)
        self._signatures = None
        if options.warm_cache:  # A mistyped setting is refused, unlike a broken cache.
            self._location = parse_location(options.warm_cache).spellings()[0]
            if options.sign_key or Policy.of(options).joined(staged.manifest.demands).authenticates:
                from modelstage_vllm.warm_cache.signatures import Signatures  # Late: it is slow to import.

                self._signatures = Signatures(options, staged.manifest.demands)
        self.environment: dict[str, str] = {}
        """Points vLLM and its compilers at our folder."""
        self._staged = staged
        self._flags = flags
        self._options = options
        self._progress = progress
        self._timeout = min(options.timeout, _STORE_TIMEOUT)
        self._result: str | None = None
        self._may_publish = False
        self._until_exit = contextlib.ExitStack()

    async def restore(self) -> None:
        if not self._options.warm_cache:
            return
        signatures = self._signatures
        with self._logging_failures("broken"):
            if self._flags.one_of_several_nodes:
                raise UnusableError("one node of several cannot start again without a broken cache")
            if signatures and not (signatures.demands or signatures.key):
                raise UnusableError(f"a digest proves only the model. {_HOW_TO_SIGN}")
            async with asyncio.timeout(_RESTORE_SECONDS):
                if source := self._staged.manifest.location.path:
                    place = self._location
                    await call_with_deadline(lambda: refuse_inside(source, place.path), place, self._timeout)
                await in_thread(self._take_folder)
                self.environment = _variables_for(self._folder.path)
                writes = not self._options.warm_cache_read_only
                self._may_publish = bool(signatures.key) if signatures else writes
                if overridden := [name for name in _FOLDERS if variable(name)]:
                    log.info("warm_cache_overrides", variables=overridden, folder=self._folder.path)
                is_down = self._progress.snapshot().outage and not self._location.path
                async with self._open(_OUTAGE_TIMEOUT if is_down else self._timeout) as (store, objects):
                    await self._restore(store, objects)
            if signatures and not signatures.key and self._result == "miss":
                self._folder.leave()
                raise UnusableError(f"it has no entry that a key of --signed-by has signed. {_HOW_TO_SIGN}")

    def discard(self) -> bool:
        """After a failed start: whether a restored cache may be to blame. If so, vLLM gets an empty one."""
        if self._result != "hit":
            return False
        self._report("broken")
        log.warning("warm_cache_broken", message="vLLM failed with it, and starts again without.")
        with self._logging_failures("broken"):
            with contextlib.suppress(OSError):
                if self._folder.empty_or_leave():
                    return True
            self._may_publish = False  # What is compiled at another path suits no other replica.
            self.environment = _variables_for(self._until_exit.enter_context(self._scratch()))
        return True

    async def publish(self) -> None:
        if not self._may_publish or self._result == "hit":
            return
        with self._logging_failures("unpublished"), self._scratch() as scratch:
            async with self._open(self._timeout) as (store, objects):
                if f"{self._key}.json" in objects and self._result == "miss" and not self._signatures:
                    log.info("warm_cache_published_by_another", key=self._key)
                    return
                archive, entry = scratch / "archive", scratch / "entry"
                await in_thread(lambda: pack(self._folder.path, archive))
                if (size := archive.stat().st_size) > _MAX_ARCHIVE_BYTES:
                    raise ValueError(f"the archive has {size} bytes, past the limit of {_MAX_ARCHIVE_BYTES}")
                digest = await in_thread(lambda: sha256_of(archive))
                record = entries.Entry(facts=self._facts, sha256=digest)
                record = self._signatures.signed(record) if self._signatures else record
                entry.write_bytes(msgspec.json.encode(record))
                await store.write(f"{self._location.prefix}{digest}.tar.gz", archive)
                await store.write(f"{self._location.prefix}{self._key}.json", entry)
            log.info("warm_cache_published", key=self._key, bytes=size)

    def _take_folder(self) -> None:
        self._facts = entries.gather_facts(self._staged, self._flags)
        self._key = entries.key_of(self._facts)
        # What another start leaves in the folder is code too, and has no signature.
        self._folder = CacheFolder(
            cache_directory(self._options) / "warm" / self._key, alone=bool(self._signatures)
        )

    async def _restore(self, store: Store, objects: dict[str, StoredObject]) -> None:
        if f"{self._key}.json" not in objects:
            self._miss(await entries.differences_from_nearest(store, objects, self._facts))
            return
        entry = await entries.read_entry(store, objects[f"{self._key}.json"])
        if self._signatures and not self._signatures.proves(entry):
            self._miss(["its entry has no signature that this start trusts"])
            return
        stored = objects.get(f"{entry.sha256}.tar.gz")
        if entry.facts != self._facts or not stored or not 0 < stored.size <= _MAX_ARCHIVE_BYTES:
            raise ValueError("its entry does not fit this start, or names no usable archive")
        if not await in_thread(lambda: self._folder.holds(entry.sha256)):
            with self._scratch() as scratch:
                archive = scratch / "archive"
                if await entries.download_archive(store, stored, archive) != entry.sha256:
                    raise ValueError(f"{stored.key} does not have that digest")
                await in_stoppable_thread(lambda stop: self._folder.restore(archive, entry.sha256, stop))
        self._report("hit")
        log.info("warm_cache_hit", key=self._key, bytes=stored.size)

    def _miss(self, differs: list[str]) -> None:
        self._report("miss")
        advice = "This server will publish an entry." if self._may_publish else _HOW_TO_PUBLISH
        log.info("warm_cache_miss", message=advice, key=self._key, differs=differs)

    @contextlib.asynccontextmanager
    async def _open(self, timeout: float) -> AsyncIterator[tuple[Store, dict[str, StoredObject]]]:
        """The store, and the cache's objects by name."""
        connection = connection_for(self._location, self._options, self._staged.manifest.connection)
        async with open_store(self._location, connection, timeout, self._progress) as store:
            yield store, (await list_tree(store, self._location.prefix, lambda _: "not ours")).objects

    def _scratch(self) -> contextlib.AbstractContextManager[Path]:
        return temporary_folder(self._folder.path.parent, SCRATCH_PREFIX)

    def _report(self, result: str) -> None:
        self._result = result
        self._progress.warm_cache_was(result)

    @contextlib.contextmanager
    def _logging_failures(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except UnusableError as error:
            self.environment = {}
            log.warning("warm_cache_off", why=str(error))
        except Exception as error:
            if isinstance(error, ModelstageError) and error.reason is Reason.DESTINATION_CONFLICT:
                raise  # A mistake in the settings, and not a fault of the cache.
            self._report(self._result or outcome)
            log.warning(f"warm_cache_{outcome}", message=str(error) or type(error).__name__)


def _variables_for(folder: Path) -> dict[str, str]:
    places = {name: str(folder / part) for name, part in _FOLDERS.items()}
    return places | {name: variable(name) or "1" for name in _SWITCHES}
