"""All that we use of vLLM's API server. tests/contract/test_resolver.py holds each release to it."""

import weakref
from pathlib import Path
from typing import Any

from vllm.entrypoints.serve.lora.protocol import UnloadLoRAAdapterRequest

from modelstage.model.contents import shorten


class ApiServer:
    """`state` is that of vLLM's application, once it has started."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._models = state.openai_serving_models
        self._engine = state.engine_client

    def lists(self, name: str, path: Path) -> bool:
        """Whether requests for this name get the adapter at this path."""
        listed = self._models.lora_requests.get(name)
        return bool(listed) and listed.lora_path == str(path)

    def lists_otherwise(self, name: str, path: Path) -> bool:
        """Where the user has opened vLLM's routes, anybody can load our copy under another name."""
        others = (listed for key, listed in self._models.lora_requests.items() if key != name)
        return any(listed.lora_path.rstrip("/") == str(path) for listed in others)

    def is_resolving(self, name: str) -> bool:
        lock = self._models.lora_resolver_lock.get(name)
        return bool(lock and lock.locked())

    def may_be_running(self, name: str) -> bool:
        """The engine can outlast an HTTP request, until its abort or for a response in the background."""
        if getattr(getattr(self._state, "openai_serving_responses", None), "background_tasks", None):
            return True
        return any(each.lora_name == name for each in self._engine.output_processor.request_states.values())

    async def try_adapter(self, name: str, path: Path, *, whole: bool) -> str | None:
        """A sentence on why the workers cannot use it, if they cannot. Each may hold only some layers."""
        answers = await self._engine.collective_rpc("modelstage_try_adapter", args=(name, str(path)))
        problems, lost, used = zip(*answers, strict=True)
        if problem := next(filter(None, problems), None):
            return f"vLLM says: {problem.replace(str(path), name).rstrip('.')}."
        if (nowhere := sorted(set(lost[0]).intersection(*lost))) and (whole or not any(used)):
            return f"vLLM finds no layer of the model for its {shorten(nowhere[0])}."
        return None

    async def unload(self, name: str, path: Path) -> None:
        """The engine takes its calls in order, so once it has answered, nothing earlier reads the path."""
        if self.lists(name, path):
            number = self._models.lora_requests[name].lora_int_id
            await self._models.unload_lora_adapter(UnloadLoRAAdapterRequest(lora_name=name))
            await self._engine.remove_lora(number)
        else:
            await self._engine.list_loras()

    def give_back_id(self) -> None:
        """vLLM counts one off for each unknown name, and keeps them in 32 bits. Call it before any await."""
        if len(self._models.lora_resolvers) == 1:  # Another resolver would still need it.
            self._models.lora_id_counter.dec()

    def drop_unused_locks(self) -> None:
        """vLLM keeps one for each name ever asked for. Whoever holds or awaits one keeps it alive."""
        locks = self._models.lora_resolver_lock
        for name in list(locks):
            if in_use := weakref.ref(locks.pop(name))():
                locks[name] = in_use
