"""Stages on the nodes that an actor uses, at the moment it starts. So late and replaced nodes are covered."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from modelstage.errors import ModelstageError
from modelstage.status.logs import log
from modelstage.system.tasks import gather_or_cancel, run_blocking
from modelstage_vllm.engine.setup import prepare_environment
from modelstage_vllm.ray.pins import PinnedModel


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
