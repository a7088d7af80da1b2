"""The hook that Ray Serve LLM runs in each replica before it configures the engine."""

from ray.llm._internal.common.callbacks.base import CallbackBase

from modelstage.system.tasks import in_thread
from modelstage_vllm.ray.nodes import stage_on_nodes


class StageOnNodes(CallbackBase):  # type: ignore[misc]
    """Stages the pinned models on every node of the replica's placement group."""

    async def on_before_node_init(self) -> None:
        await in_thread(lambda: stage_on_nodes(self.kwargs["pins"], self.ctx.placement_group))
        # Ray's own step would import vLLM on every node, to find that there is nothing to download.
        self.ctx.run_init_node = False
