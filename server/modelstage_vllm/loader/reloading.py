"""A reload replaces all of a model's weights, or is refused before it touches one, or stops the engine."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from modelstage.errors import ModelstageError, Reason, abbreviate, as_failure
from modelstage.integrity.evidence import no_evidence
from modelstage.model.paths import EVIDENCE_FILES
from modelstage.proof import Proof
from modelstage.staged import StagedModel
from modelstage.status.logs import log
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from modelstage.system.tasks import gather_or_cancel
from modelstage_vllm.boot.steps import ENGINE_PROCESS, WORKER_PROCESS, describe

Load = Callable[[Iterator[tuple[str, Any]]], Any]
Reload = Callable[[Load], Any]
_REPLY_SECONDS = 2.0  # For the caller to get the error, before the process ends.


@dataclass
class Checkpoint:
    """The staged model whose weights an engine holds. A draft that lies within it has the same object."""

    staged: StagedModel
    groups: list[Any] = field(default_factory=list)
    """vLLM's, which together span this engine's ranks. Other engines need not take part in its reload."""
    agreed: bool = False
    """vLLM reloads a draft first, so its ranks give their verdict then."""

    def admit(self, model_config: Any, open_model: Callable[[], StagedModel], *, draft: bool) -> None:
        """Moves on to the model that `open_model` proves, on every rank, or raises on every rank."""
        agreed, self.agreed = self.agreed, False
        if agreed:
            return
        try:
            staged = open_model()
            verdicts: list[Any] = [staged.revision]
        except Exception as error:
            verdicts = [as_failure(error)]
        for group in self.groups:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, verdicts, group=group.cpu_group)
            verdicts = [verdict for each in gathered for verdict in each]
        if len(set(verdicts)) > 1:
            problem = "The nodes have staged different revisions there."
            verdicts.append(ModelstageError(Reason.REVISION_MISMATCH, problem, "Stage it again on each."))
        if refusal := next((each for each in verdicts if isinstance(each, ModelstageError)), None):
            model_config.model = str(self.staged.path)  # vLLM has changed that before it asks.
            refusal = refusal.replace(f"The reload is refused, and no weight has changed. {refusal.problem}")
            log.warning("reload_refused", reason=refusal.reason.slug, message=refusal.message)
            raise refusal
        self.staged, self.agreed = staged, draft and bool(self.groups)


def check_fit(old: StagedModel, new: StagedModel, models: list[Any], is_checkpoint_format: bool) -> None:
    """vLLM keeps the config, the tokenizer and the layers that it has made of the first model."""
    reason, remedy = Reason.WRONG_KIND, "Start a new server with it."
    if not is_checkpoint_format or "presharded" in (old.manifest.kind, new.manifest.kind):
        problem = "Weights that are pre-sharded, or in a kernel's format, cannot be reloaded."
    elif new.path == old.path and new.revision != old.revision:
        reason, problem = Reason.REVISION_MISMATCH, f"{new.path} now holds revision {new.revision}."
        remedy = "Stage that into another directory, and give it as weights_path."
    elif new.path == old.path:
        return
    elif model := next((each for each in models if getattr(each, "secondary_weights", None)), None):
        problem = f"{type(model).__name__} would go on taking some of its weights from {old.path}."
    elif differing := _small_files(old) ^ _small_files(new) or _tensors(old) ^ _tensors(new):
        names = abbreviate(sorted({name for name, _ in differing}))
        problem = f"{new.manifest.source} differs from the served model in {names}."
    else:
        return
    raise ModelstageError(reason, problem, remedy)


async def check_store(proof: Proof, timeout: float) -> None:
    """What the stream would find out first, when it is too late to refuse."""
    manifest = proof.staged.manifest
    async with open_store(manifest.location, manifest.connection, timeout, Progress()) as store:
        await gather_or_cancel(store.probe(shard.stored) for shard in manifest.shards.values())
        if proof.policy.demands and not proof.evidence.method:
            shards = [read.shard.stored for read in proof.staged.reads() if read.tensors]
            found = await gather_or_cancel(map(store.checksum, shards))
            if lacking := [stored.key for stored, each in zip(shards, found, strict=True) if not each.crc]:
                raise no_evidence(lacking)


def through_the_model(
    admit: Callable[..., Reload], asked: Mapping[str, Any], groups: list[Any]
) -> Iterator[Any]:
    """For a vLLM that only asks a loader for the weights, and tells it of no failure. `asked` are its locals.

    It gets none. Instead, the model does the whole reload when vLLM next calls its `load_weights`.
    """
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    model, model_config, reload = asked["model"], asked["model_config"], None
    try:
        reload = admit(model_config, model, asked["is_checkpoint_format"])
    except ModelstageError:
        # It stops reading its workers' replies at the first error, and would take those that are left for
        # the replies to its next calls. So only the last rank raises, unless each has a caller of its own.
        if (
            all(group.is_last_rank for group in groups)
            or asked["vllm_config"].parallel_config.distributed_executor_backend == "external_launcher"
        ):
            raise

    def load(weights: Iterator[tuple[str, Any]]) -> Any:
        loaded = model.load_weights(weights)
        finalize_layerwise_reload(model, model_config)
        return loaded

    def load_once(_: object) -> Any:
        del model.load_weights
        return reload(load) if reload else None

    if asked["is_checkpoint_format"]:
        model.load_weights = load_once
    return iter(())


def _small_files(staged: StagedModel) -> set[tuple[str, Any]]:
    files = staged.manifest.files
    paths = files.keys() - staged.manifest.shards.keys() - {*EVIDENCE_FILES}
    return {(path, files[path].sha256) for path in paths if not path.endswith((".index.json", ".md"))}


def _tensors(staged: StagedModel) -> set[tuple[str, Any]]:
    reads = staged.reads([*staged.manifest.shards])
    return {(tensor.name, tuple(tensor.shape)) for read in reads for tensor in read.tensors}


@contextlib.contextmanager
def stopping_on_failure(model: Any) -> Iterator[None]:
    """vLLM would go on answering, from weights of which some are new, some old and some damaged."""
    try:
        yield
    except BaseException as error:
        failure = ModelstageError(
            Reason.VLLM_FAILED,
            f"A reload failed halfway: {describe(error)[:1000]}.",
            "Start the engine again.",
        )

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise failure

        model.forward = model.compute_logits = refuse  # A CUDA graph passes over the first.
        if multiprocessing.current_process().name.startswith((ENGINE_PROCESS, WORKER_PROCESS)):
            threading.Timer(_REPLY_SECONDS, os._exit, [1]).start()  # Any other process is the user's own.
        if isinstance(error, Exception) and not isinstance(error, ModelstageError):
            raise failure from error
        raise
