"""vLLM from Python."""

import contextlib
import copy
import os
import sys
from collections.abc import Mapping
from typing import Any

from modelstage.options import OPTION_NAMES, Options
from modelstage.system.tasks import gather_or_cancel, run_blocking
from modelstage_vllm.engine.model_checks import check_kind, check_ranks
from modelstage_vllm.engine.names import EXTRA_CONFIG_KEY, LOAD_FORMAT
from modelstage_vllm.engine.setup import WORKER_OPTIONS, check_load_format, prepare_environment


def engine_args(model: str | os.PathLike[str], **overrides: Any) -> dict[str, Any]:
    """Keyword arguments for `LLM` and `AsyncEngineArgs`, for an s3:// URI or a staged directory.

    Overrides are vLLM's arguments and modelstage's options. `tokenizer`, the draft model and
    `default_mm_loras` may be s3:// URIs too. `lora_modules={name: uri}` checks adapters before the
    engine starts, and enables LoRA. The staged files stay on disk. Raises ModelstageError.
    """
    ours = {name: overrides.pop(name) for name in OPTION_NAMES & overrides.keys()}
    check_load_format(overrides.get("load_format"))
    prepare_environment()
    arguments = run_blocking(_engine_args(os.fspath(model), ours, overrides))
    _shorten_boot(Options.read(ours).boot)
    return arguments


def lora_request(name: str, adapter: str | os.PathLike[str], lora_id: int = 1, **options: Any) -> Any:
    """A vLLM `LoRARequest` for an s3:// URI or a staged directory. Each adapter needs its own `lora_id`."""
    from vllm.lora.request import LoRARequest

    from modelstage import StagedModel, stage
    from modelstage.stores.s3.uri import is_uri

    staged = stage(str(adapter), **options) if is_uri(os.fspath(adapter)) else StagedModel.open(adapter)
    check_kind(staged, "adapter")
    return LoRARequest(name, lora_id, str(staged.path))


def _shorten_boot(boot: str) -> None:
    """The caller's process is theirs: its garbage collector, its imports and, unless they ask, its forks."""
    from modelstage_vllm.boot.method import VARIABLE

    if boot != "auto":
        os.environ.setdefault(VARIABLE, boot)
    if boot != "spawn" and "vllm" in sys.modules:
        with contextlib.suppress(ImportError):  # A vLLM outside the tested range boots as it always does.
            from modelstage_vllm.boot.inspection import inspect_models_in_a_fork

            inspect_models_in_a_fork()


async def _engine_args(model: str, ours: Mapping[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    # Late, because every vLLM process imports this package.
    from modelstage.status.progress import Progress
    from modelstage_vllm.engine.prepare import prepare_companion, prepare_model

    options, progress = Options.read(ours), Progress()
    staged = await prepare_model(model, options, progress)
    stages, ranks = arguments.get("pipeline_parallel_size", 1), arguments.get("tensor_parallel_size", 1)
    check_ranks(staged, stages=stages, ranks=ranks)

    async def replace(holder: dict[str, Any], key: str, kind: str) -> None:
        if isinstance(holder.get(key), str):
            holder[key] = await prepare_companion(
                holder[key], kind, staged.manifest.connection, options, progress
            )

    for name in arguments.keys() & {"speculative_config", "default_mm_loras"}:
        arguments[name] = copy.copy(arguments[name])  # The caller's own stays as it is.
    adapters = dict(arguments.pop("lora_modules", None) or {})
    by_modality = arguments.get("default_mm_loras") or {}
    await gather_or_cancel(
        [
            replace(arguments, "tokenizer", "tokenizer"),
            replace(arguments, "spec_model", "model"),
            replace(arguments.get("speculative_config") or {}, "model", "model"),
            *(replace(holder, key, "adapter") for holder in (adapters, by_modality) for key in holder),
        ]
    )

    for_workers = {name: str(ours[name]) for name in WORKER_OPTIONS if ours.get(name) is not None}
    extra = dict(arguments.get("model_loader_extra_config") or {})
    if str(arguments.get("load_format")).lower() != "dummy":  # That loader takes no extra config.
        extra[EXTRA_CONFIG_KEY] = for_workers | {"expect_revision": staged.revision}
    defaults = {"load_format": LOAD_FORMAT, "served_model_name": staged.manifest.name}
    return {
        **defaults,
        **({"enable_lora": True} if adapters else {}),
        **{name: value for name, value in arguments.items() if value is not None or name not in defaults},
        "model": str(staged.path),
        "model_loader_extra_config": extra,
    }
