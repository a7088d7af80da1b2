"""Brings a piece into the window from the first that has it: a sidecar, the node cache or the store."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.checks import Check
from modelstage.pieces.cache import NodeCache
from modelstage.pieces.folder import Claim, PieceFolder, State
from modelstage.pieces.layout import Piece
from modelstage.status.logs import log
from modelstage.status.records import Origin
from modelstage.stores.interface import Store
from modelstage.stores.retry import note_retry, silence_limit, stall_window
from modelstage.streaming.downloads import Downloads, Quota
from modelstage.streaming.plan import Plan
from modelstage.streaming.verifier import InPool, Verifier
from modelstage.streaming.versions import Versions
from modelstage.streaming.window import Window
from modelstage.system.resources import free_descriptors

_LOOK_SECONDS = 0.02
_MOST_CLAIMS = 2048
_DESCRIPTORS_PER_CLAIM = 2


class Sources:
    """A folder that lets a piece down costs time, never the load."""

    def __init__(
        self,
        plan: Plan,
        store: Store,
        cache: NodeCache | None,
        window: Window,
        verifier: Verifier,
        in_pool: InPool,
    ) -> None:
        self.versions = Versions(store)
        self.outran_cache = False
        """A piece was left out of the cache, because its disk was behind."""
        self._store = store
        self._cache = cache
        self._window = window
        self._verifier = verifier
        self._in_pool = in_pool
        self._timeout = plan.options.timeout
        folder = plan.options.head_start_folder if store.connection else None
        self._head_start = (
            PieceFolder(folder, stall_window(self._timeout)) if folder and folder.is_dir() else None
        )
        self._streamer = Downloads(plan, store, self.versions, window.descriptor)
        self._own_client = Downloads(plan, store, self.versions, window.descriptor, of_one_version=True)
        # A piece is claimed only when its download is about to begin, so that the node's pods share the work.
        self._claimable = Quota(plan.tuning.in_flight)
        most_claims = max(1, min(_MOST_CLAIMS, free_descriptors() // _DESCRIPTORS_PER_CLAIM))
        self._least_claim = plan.tuning.in_flight // most_claims
        self._claims: set[Claim] = set()

    async def read(self, piece: Piece, address: int) -> Origin:
        """Afterwards, it has passed all the checks that it can be held to by itself."""
        data = self._window.view(address, piece.size)
        if self._head_start and await self._read_from(self._head_start, piece, data):
            self._head_start.discard(piece)
            self.versions.was_read(piece.stored)
            return Origin.HEAD_START
        if not (cache := self._cache):
            await self._download(self._streamer, piece, address, data)
            return Origin.STORE
        if origin := await self._read_from(cache, piece, data):
            return origin
        async with self._claimable.take(max(piece.size, self._least_claim)):
            is_anothers = cache.look(piece) is not State.MISSING
            if not is_anothers and (claim := self._claim(cache, piece)):
                await self._download_and_keep(cache, claim, address, data)
                return Origin.STORE
        if await self._read_from(cache, piece, data):  # Another pod may have claimed it meanwhile.
            return Origin.NEIGHBOUR
        await self._download(self._streamer, piece, address, data)
        return Origin.STORE

    def watch(self, seconds: float) -> None:
        for downloads in (self._streamer, self._own_client):
            downloads.watch(seconds)
        for claim in self._claims:
            claim.keep()

    def close(self, *, after_load: bool) -> None:
        for downloads in (self._streamer, self._own_client):
            downloads.close()
        if self._head_start and after_load:  # Its sidecar may have been killed.
            self._head_start.clear()

    async def _read_from(self, folder: PieceFolder, piece: Piece, data: memoryview) -> Origin | None:
        """None unless the folder has it, or soon will. The origin is that for a piece of the cache."""
        origin, deadline = Origin.CACHE, time.monotonic() + self._timeout / 4
        while (state := folder.look(piece)) is State.CLAIMED and time.monotonic() < deadline:
            origin = Origin.NEIGHBOUR
            await asyncio.sleep(_LOOK_SECONDS)
        if state is not State.WHOLE:
            return None
        try:
            await self._on_volume(folder, lambda: folder.read_into(piece, data, check=not piece.checks))
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning("piece_unusable", folder=folder.path, key=piece.stored.key, cause=str(error))
        else:
            if not (failed := await self._verifier.failed_check(piece, data)):
                return origin
            log.warning(
                "piece_unusable", folder=folder.path, key=piece.stored.key, cause="it fails its check"
            )
            self._store.progress.retried(self._verifier.mismatch(piece.stored, failed))
        folder.discard(piece)
        return None

    def _claim(self, cache: NodeCache, piece: Piece) -> Claim | None:
        if cache.takes(piece):
            try:
                if cache.keeps_up():
                    return cache.claim(piece)
                self.outran_cache = True
            except OSError as error:
                cache.stop_writing(error)
        return None

    async def _download_and_keep(
        self, cache: NodeCache, claim: Claim, address: int, data: memoryview
    ) -> None:
        """What outlives the load must be verified, or else be known to be of the shard's version."""
        piece = claim.piece
        downloads = self._streamer if piece.checks else self._own_client
        with contextlib.closing(claim):
            self._claims.add(claim)
            try:
                await self._download(downloads, piece, address, data)
            finally:
                self._claims.remove(claim)
            try:
                await self._on_volume(cache, lambda: claim.write(data))
                claim.seal()
            except OSError as error:
                cache.stop_writing(error)

    async def _download(self, downloads: Downloads, piece: Piece, address: int, data: memoryview) -> None:
        await downloads.read(piece, address)
        if failed := await self._verifier.failed_check(piece, data):
            await self._read_again(piece, data, failed)

    async def _read_again(self, piece: Piece, data: memoryview, first: Check) -> None:
        """With the reader's own client, which names a shard that has been replaced."""
        note_retry(self._verifier.mismatch(piece.stored, first), self._store.progress)
        await self._store.read_into(piece.stored, data, piece.offset)
        if failed := await self._verifier.failed_check(piece, data):
            damage = self._verifier.mismatch(piece.stored, failed)
            raise damage.replace(f"{damage.problem} A second read did not match either.")

    async def _on_volume(self, folder: PieceFolder, work: Callable[[], None]) -> None:
        """A thread that hangs there still uses the piece's place, so the load cannot go on without it."""
        job, limit = asyncio.ensure_future(self._in_pool(work)), silence_limit(2 * self._timeout)
        if not (await asyncio.wait([job], timeout=limit))[0]:
            raise ModelstageError(
                Reason.STORE_STALLED,
                f"Reading or writing {folder.path} has hung for {limit:.0f} s.",
                "Check that volume and the node's log, or start without --node-cache.",
            )
        job.result()
