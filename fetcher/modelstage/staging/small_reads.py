"""Judges a model's small files as staging would, for the commands that stage nothing."""

import io

from modelstage.model import limits
from modelstage.model.headers import header_length
from modelstage.model.small_files import bytes_to_check
from modelstage.staging.causes import explained
from modelstage.staging.resolve import ResolvedModel, check_files
from modelstage.staging.verifier import Sink
from modelstage.stores.interface import Store
from modelstage.system.tasks import gather_or_cancel


async def check_without_staging(store: Store, model: ResolvedModel) -> list[str]:
    """Returns the warnings. With verification on, each file is read whole, but only its start is kept."""
    plan = model.plan
    starts: dict[str, bytes] = {}
    header_bytes = 0

    async def read_start(path: str) -> None:
        nonlocal header_bytes
        stored, count, kept = plan.files[path], bytes_to_check(plan, path), io.BytesIO()

        def start() -> Sink:
            kept.seek(0)
            return lambda chunk: kept.write(chunk[: count - kept.tell()])

        if model.request.policy.verify:
            await model.verifier.copy(path, stored, start)
        else:
            await store.copy(stored, kept.write, 0, count)
        starts[path] = kept.getvalue()
        if path.endswith(".safetensors"):
            length = header_length(starts[path], stored.size, path)
            header_bytes += length
            limits.check(header_bytes, limits.MAX_TOTAL_HEADER_BYTES, "header bytes in auxiliary weights")
            starts[path] += await store.read(stored, len(starts[path]), length)

    async with explained(store, model.folder, model.listing, model.request.selection):
        await gather_or_cancel(map(read_start, plan.files))
    return await check_files(store, model, lambda path, count: starts[path][:count])
