"""`serve`'s head start: it starts the reader while vLLM boots, and lets it read ahead."""

import contextlib
from collections.abc import Mapping

from modelstage.errors import as_failure
from modelstage.options import Options
from modelstage.pieces.head_start import fill_cache, size_for_head_start
from modelstage.pieces.layout import Range, ranges_of, tensors_of
from modelstage.proof import Proof
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.streaming.line import Line
from modelstage.streaming.messages import HeadStart
from modelstage.streaming.plan import FIRST_LOAD, Plan, reader_name
from modelstage.system.files import make_private_folder, try_lock
from modelstage.system.tasks import gather_or_cancel, in_thread


class EarlyReader:
    """`reserved` is the memory that vLLM will take. `variables` are what its flags set for the streamer."""

    def __init__(
        self,
        proof: Proof,
        options: Options,
        progress: Progress,
        *,
        ranks: int,
        reserved: int,
        variables: Mapping[str, str],
    ) -> None:
        self._proof, self._options, self._progress = proof, options, progress
        self._ranks, self._reserved, self._variables = ranks, reserved, variables
        self._lines: list[Line] = []
        self._is_stopped = False

    async def run(self) -> None:
        """Until the load is over. A failure here costs time, never the start: a rank then starts a reader."""
        manifest, options = self._proof.staged.manifest, self._options
        may_read = manifest.kind == "model" and not manifest.location.path  # A folder is read in place.

        async def fill() -> None:
            if not await fill_cache(self._proof, options, self._progress, self._reserved):
                await in_thread(self._read_ahead)

        try:
            if may_read and options.node_cache:
                await gather_or_cancel([in_thread(self._follow), fill()])
            else:
                await in_thread(self._read_ahead if may_read else self._follow)
        except Exception as error:
            log.warning("head_start_off", why=as_failure(error).problem)
        finally:
            self.stop()

    def stop(self) -> None:
        """A reader that no rank has come to then ends."""
        self._is_stopped = True
        for line in self._lines:
            line.interrupt()

    def _read_ahead(self) -> None:
        """Head start is left to a sidecar that has come first. One that comes later waits for its folder."""
        options = self._options
        budget = size_for_head_start(options.head_start, self._reserved)
        with contextlib.ExitStack() as held:
            if budget and (folder := options.head_start_folder):
                with contextlib.suppress(OSError):
                    if not folder.is_dir():
                        make_private_folder(folder)
                    budget = budget if held.enter_context(try_lock(folder)) else 0
            self._follow(budget)

    def _follow(self, budget: int = 0) -> None:
        """Start the reader, let it read so many bytes ahead, and report on that."""
        proof, options, progress = self._proof, self._options, self._progress
        ranges = self._ranges() if budget else {}
        budget = budget if ranges else 0
        line = Line(
            reader_name(proof, options, FIRST_LOAD),
            HeadStart(ranges, budget),
            proof.staged.manifest,
            lambda: Plan.of(proof, options, self._ranks, variables=self._variables),
            options.timeout,
            progress,
        )
        self._lines.append(line)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(line.close)
            if budget:
                log.info("head_start", budget_bytes=budget)
                expected = sum(end - start for each in ranges.values() for start, end in each)
                cleanup.enter_context(progress.fetching_ahead(expected, 0))
                cleanup.callback(progress.head_start_holds, 0)
            try:
                while not self._is_stopped and line.latest.methods is None:
                    answer = line.ask([])
                    if answer.news.received:  # The estimate of the time left goes by the latest arrival.
                        progress.fetched(answer.news.received)
                    if budget:
                        progress.head_start_holds(answer.head_start_bytes)
            except Exception as error:
                if not (self._is_stopped or line.latest.to_read):  # Else a rank names the cause.
                    log.warning("head_start_stopped", why=as_failure(error).problem)

    def _ranges(self) -> dict[str, list[Range]]:
        """What this node's ranks surely load. A draft's layers are left to the draft's own reader."""
        staged = self._proof.staged
        if not (is_loaded := tensors_of(staged, self._progress.snapshot().stages, drafts=False)):
            log.info("head_start_off", why="the config does not tell which layers this node's stages have")
            return {}
        return {
            read.shard.key: ranges_of(t for t in read.tensors if is_loaded(t.name)) for read in staged.reads()
        }
