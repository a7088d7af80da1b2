"""Stages the adapters, draft model and tokenizer that vLLM's flags name by URI."""

import json
from collections.abc import Awaitable, Callable

from modelstage.system.tasks import gather_or_cancel
from modelstage_vllm.engine.flags import Flags

Prepare = Callable[[str, str], Awaitable[str]]
"""From a name and the kind that it must be, to what vLLM should be given."""


async def stage_companions(flags: Flags, prepare: Prepare) -> None:
    async def plain(name: str, kind: str) -> None:
        if (given := flags.value(name)) and (path := await prepare(given, kind)) != given:
            flags.replace(name, [path])

    async def draft() -> None:
        given = flags.member("speculative-config", "model")
        if isinstance(given, str) and (path := await prepare(given, "model")) != given:
            flags.replace_member("speculative-config", "model", path)

    async def adapter(item: str) -> str:
        if not item.lstrip().startswith("{"):
            name, equals, given = item.partition("=")
            if not equals or (path := await prepare(given, "adapter")) == given:
                return item
            return json.dumps({"name": name, "path": path})
        try:
            fields = json.loads(item)
        except ValueError:
            return item  # vLLM reports it.
        if not isinstance(fields.get("path"), str):
            return item
        return json.dumps(fields | {"path": await prepare(fields["path"], "adapter")})

    async def adapters() -> None:
        given = flags.values("lora-modules") or []
        if (items := await gather_or_cancel(map(adapter, given))) != given:
            flags.replace("lora-modules", items)

    await gather_or_cancel(
        [plain("tokenizer", "tokenizer"), plain("spec-model", "model"), draft(), adapters()]
    )
