"""Which pipeline stages run on this node, by vLLM's flags."""

import math

from modelstage_vllm.engine.flags import Flags


def local_stages(flags: Flags) -> range | None:
    """Those with at least one rank here. None where Ray or a launcher places the ranks, or vLLM refuses."""
    if {flags.value("distributed-executor-backend"), flags.value("data-parallel-backend")} - {
        None,
        "mp",
        "uni",
    }:
        return None
    size, replicas = flags.count("pipeline-parallel-size"), flags.count("data-parallel-size")
    nodes, node = flags.count("nnodes"), flags.count("node-rank", 0)
    if min(size, replicas, nodes) < 1 or not 0 <= node < nodes:
        return None
    local_replicas = flags.count("data-parallel-size-local", max(1, replicas // nodes))
    if not 1 <= local_replicas <= replicas:
        return None  # With 0, this node has only the API server.
    # A replica's ranks are numbered stage by stage, and each of its nodes takes an equal run of them.
    spanned = max(1, nodes // (replicas // local_replicas))
    place = node % spanned
    return range(place * size // spanned, math.ceil((place + 1) * size / spanned))
