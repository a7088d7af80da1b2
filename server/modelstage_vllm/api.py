"""From Python: arguments for vLLM, and the stream for a program without it."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from modelstage.api import read_keywords
from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.headers import parse_index
from modelstage.model.layout import HF_INDEX, MISTRAL_INDEX
from modelstage.options import OPTION_NAMES, Options, StageOptions, StreamOptions, StrPath
from modelstage.policy import Policy
from modelstage.staged import StagedModel, is_staged, read_manifest
from modelstage.status.progress import Progress
from modelstage.stores.sources import parse_source
from modelstage.system.environment import tidy_environment
from modelstage.system.tasks import run_blocking
from modelstage_vllm import compat
from modelstage_vllm.boot.method import VARIABLE
from modelstage_vllm.engine import setup
from modelstage_vllm.engine.model_checks import check_prompts, check_ranks, default_name
from modelstage_vllm.engine.names import EXTRA_CONFIG_KEY, LOAD_FORMAT

if TYPE_CHECKING:
    from modelstage.proof import Proof


@dataclasses.dataclass(frozen=True)
class Engine:
    """What `engine_args` has prepared, and with which options."""

    arguments: dict[str, Any]
    proof: "Proof"
    options: Options


_CONNECTION = {"endpoint_url", "region", "addressing", "anonymous", "ca_bundle"}
_engines: list[Engine] = []
"""vLLM lets a request name any adapter, so `lora_request` must remember what the engines demand."""


def engine_args(
    model: StrPath,
    *,
    endpoint_url: str | None = None,
    region: str | None = None,
    addressing: Literal["auto", "path", "virtual"] | None = None,
    anonymous: bool | None = None,
    ca_bundle: StrPath | Sequence[StrPath] | None = None,
    timeout: float | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    weights: Literal["auto", "hf", "mistral"] | None = None,
    ignore_index: bool | None = None,
    max_staged_size: int | str | None = None,
    expect_revision: str | None = None,
    verify: Literal["auto", "require", "off"] | None = None,
    expect_digest: str | None = None,
    signed_by: StrPath | Sequence[StrPath] | None = None,
    signer: str | Sequence[str] | None = None,
    cache_dir: StrPath | None = None,
    node_cache: StrPath | None = None,
    node_cache_size: int | str | None = None,
    state_dir: StrPath | None = None,
    head_start_dir: StrPath | None = None,
    device_ring: bool | None = None,
    boot: Literal["auto", "fork", "spawn"] | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Keyword arguments for `LLM` and `AsyncEngineArgs`, for an s3:// URI, a folder or a staged directory.

    The named keywords are modelstage's options, and `overrides` are vLLM's. `tokenizer`, the draft model
    and `default_mm_loras` may be URIs too. `lora_modules={name: uri}` checks adapters before the
    engine starts, and enables LoRA. The staged files stay on disk. Raises ModelstageError.
    """
    ours = {name: value for name, value in locals().items() if name in OPTION_NAMES}
    _engines.append(engine := prepare_engine(model, ours | overrides))
    return dict(engine.arguments)


def prepare_engine(model: StrPath, keywords: Mapping[str, Any]) -> Engine:
    overrides = dict(keywords)
    ours = {name: overrides.pop(name) for name in OPTION_NAMES & keywords.keys()}
    used = {*StreamOptions.__optional_keys__, "boot"}
    options = read_keywords(ours, used)
    ours = {name: value for name, value in ours.items() if name in used}
    # Workers must use the cache that is staged into, whatever their own variables and working directory are.
    ours |= {"node_cache": options.node_cache, "node_cache_size": options.node_cache_size}
    setup.check_load_format(overrides.get("load_format"))
    setup.prepare_environment()
    engine = run_blocking(_prepare(os.fspath(model), ours, options, overrides))
    _shorten_boot(options.boot)
    return engine


def lora_request(
    name: str,
    adapter: StrPath,
    lora_id: int | None = None,
    *,
    engine: Mapping[str, Any] | None = None,
    **options: Unpack[StageOptions],
) -> Any:
    """A vLLM `LoRARequest` for a URI, a folder or a staged directory. Without `lora_id`, it gets its own.

    `engine` is what `engine_args` returned. The adapter must fit that model and meet its demands. Without
    it, it must meet the demands of every `engine_args` call of this process, and fit one of their models.
    """
    from vllm.lora.request import LoRARequest

    from modelstage_vllm.engine.adapter_checks import check_adapters
    from modelstage_vllm.engine.adapter_ids import identify
    from modelstage_vllm.engine.prepare import stage_companion

    engines = [each for each in _engines if engine is None or _is_same(each.arguments, engine)]
    if engine is not None and not engines:
        problem = "The engine is not one that engine_args has returned in this process."
        raise ModelstageError(Reason.BAD_SETTING, problem, "Pass its result, or leave engine out.")
    settings = read_keywords(options, StageOptions.__optional_keys__)
    # The variables pin the base model, so only these two keywords pin the adapter.
    own = Policy.of(settings)
    policy = own.for_companion().pinned_to(options.get("expect_revision") and own.revision)
    if options.get("expect_digest"):
        policy = policy.joined(own.demands)
    connection = None
    for each in engines:
        policy = policy.joined(each.proof.policy.for_companion().demands)
    if engines:  # So that it is staged where the engine has it already.
        given = {name: getattr(settings, name) for name, value in options.items() if value is not None}
        settings = dataclasses.replace(engines[-1].options, **given)
        connection = None if given.keys() & _CONNECTION else engines[-1].proof.staged.manifest.connection
    staged = run_blocking(stage_companion(adapter, "adapter", policy, settings, Progress(), connection))
    named, misfits = [(name, str(staged.path))], []
    if not engines:
        check_adapters(named, None, None)
    for each in engines:
        try:
            check_adapters(named, each.proof.staged, each.arguments.get("max_lora_rank"), each.arguments)
        except ModelstageError as error:
            misfits.append(error)
    if misfits and len(misfits) == len(engines):
        raise misfits[-1]
    return LoRARequest(name, *identify(name, staged, lora_id))


def _is_same(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    return all(ours[key] == theirs.get(key) for key in ("model", "model_loader_extra_config"))


def _shorten_boot(boot: str) -> None:
    """The caller's process is theirs: its garbage collector, its imports and, unless they ask, its forks."""
    compat.warn_if_untested()
    boot = boot if compat.is_tested() else "spawn"
    if boot != "auto":
        os.environ.setdefault(VARIABLE, boot)
    if boot != "spawn" and "vllm" in sys.modules:
        from modelstage_vllm.boot.forks import inspect_models_in_a_fork

        inspect_models_in_a_fork()


async def _prepare(
    model: str, ours: Mapping[str, Any], options: Options, arguments: dict[str, Any]
) -> Engine:
    # Late, because every vLLM process imports this package.
    from modelstage_vllm.engine.adapter_checks import check_adapters
    from modelstage_vllm.engine.companions import stage_companions
    from modelstage_vllm.engine.prepare import prepare_companion, prepare_model

    progress = Progress()
    proof = await prepare_model(model, options, progress)
    staged = proof.staged
    stages, ranks = arguments.get("pipeline_parallel_size", 1), arguments.get("tensor_parallel_size", 1)
    check_ranks(staged, stages=stages, ranks=ranks)
    setup.check_keeps_demands(arguments.get, arguments.get("speculative_config") or {}, proof.policy)

    arguments = await stage_companions(
        arguments, lambda name, kind: prepare_companion(name, kind, proof, options, progress)
    )
    check_prompts(proof.staged, arguments.get)
    adapters = arguments.pop("lora_modules", None)
    named = [*(adapters or {}).items(), *(arguments.get("default_mm_loras") or {}).items()]
    check_adapters(named, staged, arguments.get("max_lora_rank"), arguments)
    extra = dict(arguments.get("model_loader_extra_config") or {})
    if setup.uses_our_loader(arguments.get("load_format")):
        extra[EXTRA_CONFIG_KEY] = setup.loader_options(
            ours, proof.policy, staged.revision, setup.expected_local_ranks(arguments.get)
        )
    name = arguments.get("served_model_name") or default_name(staged)
    defaults = {"load_format": LOAD_FORMAT, "served_model_name": name}
    arguments = {
        **defaults,
        **({"enable_lora": True} if adapters else {}),
        **{key: value for key, value in arguments.items() if value is not None or key not in defaults},
        **setup.lengthen_timeouts(arguments.get),
        "model": str(staged.path),
        "model_loader_extra_config": extra,
    }
    return Engine(arguments, proof, options)


def stream_weights(
    model: StrPath,
    *,
    device: Any = "cpu",
    local_rank: int = 0,
    local_ranks: int = 1,
    **options: Unpack[StreamOptions],
) -> Generator[tuple[str, Any], None, None]:
    """Yield `(name, tensor)` in file order, for a URI, a folder or a staged directory. The tensors are yours.

    The options are the command line's, spelt with underscores. The model is validated and staged by this
    call. Only the stream's end shows that all is verified, and that no shard changed meanwhile. Both raise
    ModelstageError.

    `local_ranks` processes of one node, each with its own `local_rank`, share one read of the model.
    """
    if not (isinstance(local_rank, int) and isinstance(local_ranks, int) and 0 <= local_rank < local_ranks):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"local_rank is {local_rank!r}, and local_ranks is {local_ranks!r}.",
            "Give whole numbers, and count the ranks from 0.",
        )
    settings = read_keywords(options, StreamOptions.__optional_keys__)
    compat.require("torch", *compat.STREAMER)
    tidy_environment()
    # Late, because every vLLM process imports this package.
    from modelstage.streaming.line import ReaderProcess

    # It starts while torch is imported and the model is checked. Several ranks start one when they meet.
    spare = None
    if local_ranks == 1:
        with contextlib.suppress(ModelstageError):  # `prepare_model` names what is wrong.
            source = read_manifest(Path(model)).location if is_staged(model) else parse_source(model)
            spare = ReaderProcess(source.scheme)
    from modelstage.streaming.tensors import Destination, Rank, stream_tensors
    from modelstage_vllm.engine.prepare import prepare_model

    destination = Destination.named(str(device), pins=settings.device_ring)
    proof = run_blocking(prepare_model(model, settings, Progress(), wait=False))
    staged = proof.staged
    if staged.manifest.kind == "presharded":
        raise ModelstageError(
            Reason.WRONG_KIND,
            f"{staged.manifest.source} is pre-sharded, so each of its tensors is one rank's part.",
            "Stream the checkpoint that it was made from.",
        )
    _check_all_indexed(staged)
    rank = Rank(label=str(local_rank), local=local_ranks, sharing=local_ranks)

    def stream() -> Generator[tuple[str, Any], None, None]:
        progress = Progress(settings.state_dir, f"rank-{rank.label}")
        try:
            yield from stream_tensors(proof, None, settings, progress, rank, destination, spare)
        except ModelstageError as error:
            progress.failed(error)
            raise
        finally:
            progress.close()

    return stream()


def _check_all_indexed(staged: StagedModel) -> None:
    """Staging leaves this to the loader, which knows whether the model needs a tensor. Here there is none."""
    for index in staged.manifest.files.keys() & {HF_INDEX, MISTRAL_INDEX}:
        present = {tensor.name for read in staged.reads() for tensor in read.tensors}
        if absent := sorted(parse_index(staged.content(index), index).keys() - present):
            raise ModelstageError(
                Reason.WEIGHTS_INCOMPLETE,
                f"In {staged.manifest.source}, {index} names {abbreviate(absent)}, which no shard has.",
                "Upload the missing tensors. If the shards are right, stage it with ignore_index=True.",
            )
