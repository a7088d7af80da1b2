"""Stages the pinned models on the nodes that an actor uses, as it starts. So late nodes are covered too."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage.staged import StagedModel
from modelstage.staging.request import StageRequest, find_staged_model
from modelstage.staging.stage import obtain
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.system.tasks import gather_or_cancel, in_thread, run_blocking
from modelstage_vllm.engine.setup import prepare_environment


@dataclass(frozen=True, kw_only=True)
class PinnedModel:
    """It travels in Ray's config, so like the manifest it holds no secret: each node has its own."""

    path: Path
    request: StageRequest
    """With the application's demands, and those that the builder's copy was staged under."""
    fetched: bool
    """A fetcher owns the directory on each node, so it is checked and never written."""

    @classmethod
    def of(cls, staged: StagedModel, options: Options, policy: Policy, *, fetched: bool) -> "PinnedModel":
        request = StageRequest.from_manifest(staged.manifest, policy.pinned_to(staged.revision), options)
        return cls(path=staged.path, request=request, fetched=fetched)

    async def stage(self) -> None:
        """Make this node hold the pinned revision, at the pinned path."""
        try:
            there = self.fetched or await in_thread(self._is_in_place)
            await obtain(self.request, self.path, Progress(), fetched=there)
        except ModelstageError as error:
            raise error.replace(remedy=self._remedy(error.reason)) from None

    def _is_in_place(self) -> bool:
        """Many actors start on one node, and only the first needs the store."""
        staged = find_staged_model(self.request, self.path)
        # The loader takes the region and the addressing from the manifest, and an earlier job's may be stale.
        return staged is not None and staged.manifest.connection == self.request.connection

    def _remedy(self, reason: Reason) -> str:
        """The usual remedies name flags, which nobody has passed here."""
        if reason is Reason.REVISION_MISMATCH and self.fetched:
            return "Recreate all pods of the Ray cluster together. Give each revision its own folder."
        if reason is Reason.REVISION_MISMATCH:
            return "The model has changed since this application or job began. Restore it, or start anew."
        if reason is Reason.VOLUME_UNWRITABLE:
            return "Set cache_dir in engine_kwargs to a folder that every node can write."
        return ""


def stage_on_nodes(pins: Sequence[PinnedModel], group: Any) -> None:
    """Stage on this node and on each node of the placement group, if there is one, all at once."""
    prepare_environment()
    nodes = set(ray.util.placement_group_table(group)["bundles_to_node_id"].values()) if group else set()
    tasks = [
        # No CPU is asked for, since the placement group may hold them all.
        ray.remote(_stage_here)
        .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        .remote(pins)
        for node in nodes - {ray.get_runtime_context().get_node_id()}
    ]
    failure = _stage_here(pins)
    while tasks and not failure:
        (done,), tasks = ray.wait(tasks)
        failure = ray.get(done)
    if failure:
        log.error("failed", reason=failure.reason.slug, message=failure.message)
        raise failure


def _stage_here(pins: Sequence[PinnedModel]) -> ModelstageError | None:
    """The failure is returned, because Ray would bury a raised one in a traceback."""
    try:
        run_blocking(gather_or_cancel(pin.stage() for pin in pins))
    except ModelstageError as error:
        node = ray.util.get_node_ip_address()
        return error.replace(f"On Ray node {node}: {error.problem}")
    return None
