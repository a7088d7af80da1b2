"""This worker among the others: who it is, that all load one revision, and that all fail if one does."""

import contextlib
import functools
import secrets
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from vllm.distributed import get_world_group

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.system.environment import variable
from modelstage.system.tasks import in_background
from modelstage_vllm.engine.channel import VARIABLE, Event, heartbeat, tell
from modelstage_vllm.engine.setup import expected_local_ranks

_NOTIFY_SECONDS = 5.0


@functools.cache
def _progress(state_dir: Path | None, label: str) -> Progress:
    """One for each process, however many models it loads."""
    return Progress(state_dir, f"rank-{label}")


class _Greeting(NamedTuple):
    """What each rank tells the others before a load."""

    revision: str
    pod: tuple[str, Path | None]
    token: str


class Ranks:
    """`label` is this rank's number, and `local` counts the pod's. Without a group it tells no other."""

    latest: ClassVar["Ranks | None"] = None

    def __init__(
        self, options: Options, label: str, local: int, group: Any = None, replicas: int = 1
    ) -> None:
        """`replicas` counts the engines of this pod that vLLM keeps apart, each with `local` ranks."""
        self.label = label
        self.local = local * replicas
        self.engine: str = self.latest.engine if self.latest else ""
        """Tells its ranks from another engine's. `serve` does that by its state directory."""
        self._replicas = replicas
        self._state_dir = options.state_dir
        self._group = group

    @classmethod
    def of_this_process(cls, options: Options) -> "Ranks":
        """For a reload, to which vLLM tells nothing of the ranks. It enters no collective."""
        return cls(options, cls.latest.label, cls.latest.local) if cls.latest else cls(options, "0", 1)

    @classmethod
    def of(cls, parallel: Any, options: Options, pod_ranks: int, *, together: bool) -> "Ranks":
        """`pod_ranks` is by the user's settings: vLLM tells a dense model's replica that it is alone."""
        if not torch.distributed.is_initialized():
            return cls.of_this_process(options)
        tell(Event.RANKS_MET)
        world = get_world_group()
        number = parallel.data_parallel_index * parallel.world_size + world.rank % parallel.world_size
        # With elastic expert parallelism, workers join a running group and load by themselves.
        together = together and world.world_size > 1 and not parallel.enable_elastic_ep
        local = expected_local_ranks(lambda name: getattr(parallel, name))
        elsewhere = parallel.data_parallel_external_lb or parallel.data_parallel_backend == "ray"
        replicas = max(1, pod_ranks // local) if parallel.data_parallel_size == 1 and not elsewhere else 1
        ranks = cls(options, str(number), local, world.cpu_group if together else None, replicas)
        cls.latest = ranks if together else cls.latest or ranks  # Ranks that meet count best.
        return ranks

    @property
    def together(self) -> bool:
        return self._group is not None

    @property
    def progress(self) -> Progress:
        return _progress(self._state_dir, self.label)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Around a load. It tells the supervisor of a failure, since vLLM says only that a worker died."""
        try:
            with heartbeat(self.label):
                yield
        except ModelstageError as error:
            self.progress.failed(error)
            log.error(
                "load_failed", rank=self.label, reason=error.reason.slug, message=error.message, **error.facts
            )
            tell(Event.FAILED, error=error)
            raise

    def agree(self, open_model: Callable[[], StagedModel]) -> StagedModel:
        """Open the model on every rank. Each node staged for itself, so they may differ."""
        with self._broadcasting_failures():
            staged = open_model()
        if self.together:
            pod = socket.gethostname(), self._state_dir
            answers = self._gather(_Greeting(staged.revision, pod, secrets.token_hex(8)))
            self.local = self._replicas * sum(theirs.pod == pod for _, theirs in answers)
            if self._replicas == 1 and not variable(VARIABLE):  # Replicas that never meet must still share.
                self.engine = min(theirs.token for _, theirs in answers)
            first_with = {theirs.revision: rank for rank, theirs in reversed(answers)}
            if len(first_with) > 1:
                seen = ", ".join(f"rank {rank} has {revision[:12]}" for revision, rank in first_with.items())
                raise ModelstageError(
                    Reason.REVISION_MISMATCH,
                    f"The nodes staged different revisions of {staged.manifest.source}: {seen}.",
                    "Recreate all pods of the group together. Give each revision its own folder."
                    + ("" if staged.manifest.connection else " Copy it with its times, as `cp -a` does."),
                )
        return staged

    @contextlib.contextmanager
    def finishing_together(self) -> Iterator[None]:
        """Leave the load together, so that each pod can name a failure on another."""
        with self._broadcasting_failures():
            yield
        if self.together:
            self._gather(None)

    @contextlib.contextmanager
    def _broadcasting_failures(self) -> Iterator[None]:
        try:
            yield
        except ModelstageError as error:
            if self.together:
                # Ranks that are still loading are not waited for. They find the connection closed.
                with contextlib.suppress(Exception):
                    in_background(functools.partial(self._gather, error)).result(_NOTIFY_SECONDS)
            raise

    def _gather(self, ours: Any) -> list[tuple[str, Any]]:
        """Each rank's label and answer. Labels may repeat, as a draft's config can hide the replicas."""
        answers: list[Any] = [None] * torch.distributed.get_world_size(self._group)
        try:
            torch.distributed.all_gather_object(answers, (self.label, ours), group=self._group)
        except RuntimeError as error:
            raise ModelstageError(
                Reason.VLLM_FAILED,
                f"Another rank went away during the load: {error}.",
                "Its pod has the cause.",
            ) from None
        for rank, answer in answers:
            if isinstance(answer, ModelstageError):
                raise answer.replace(f"On rank {rank}: {answer.problem}")
        return answers
