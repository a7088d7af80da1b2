"""The `modelstage` load format."""

import contextlib
import dataclasses
import logging
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader

from modelstage.errors import ModelstageError, Reason
from modelstage.proof import Proof, prove
from modelstage.staged import ShardRead, StagedModel, is_staged, read_manifest
from modelstage.status.logs import logging_like
from modelstage.system.environment import tidy_environment
from modelstage.system.tasks import run_blocking
from modelstage_vllm.adapters.cpu import shield_base_requests
from modelstage_vllm.engine.header_cache import open_cached
from modelstage_vllm.engine.model_checks import check_kind, unverifiable
from modelstage_vllm.engine.names import EXTRA_CONFIG_KEY
from modelstage_vllm.engine.setup import read_loader_options
from modelstage_vllm.loader import completeness, device, filters, reloading, weight_files
from modelstage_vllm.loader.ranks import Ranks
from modelstage_vllm.loader.reloading import Checkpoint, Load, Reload

Weights = Generator[tuple[str, Any], None, None]
_TRACK = "enable_weights_track"  # The default loader's name for the same switch.
_VLLM_LOG = logging.getLogger("vllm")
# The loader that filled each model. For a reload, vLLM makes a new one, and tells it of no draft.
_LOADERS: "weakref.WeakKeyDictionary[Any, ModelstageLoader]" = weakref.WeakKeyDictionary()


class ModelstageLoader(RunaiModelStreamerLoader):  # type: ignore[misc]
    """Streams what the manifest names, where the stock loader streams whatever it lists."""

    def __init__(self, load_config: Any) -> None:
        tidy_environment()
        extra = dict(load_config.model_loader_extra_config or {})
        ours = extra.pop(EXTRA_CONFIG_KEY, None) or {}
        self._options, self._users_policy, self._pod_ranks = read_loader_options(ours)
        # vLLM has read the config by now, so this pin keeps it from the weights of a later staging.
        self._policy = self._users_policy.pinned_to(self._options.expect_revision)
        self._checkpoint: Checkpoint | None = None
        self._proof: Proof | None = None
        self._tracks: bool | None = extra.pop(_TRACK, None)
        # The parent checks its own options, and exports them to the streamer.
        super().__init__(dataclasses.replace(load_config, model_loader_extra_config=extra))
        self._shared_config = load_config
        self._is_draft = False
        self._on_last_stage_only = False
        self._streams = 0
        self._destination: Any = None
        self._ranks = Ranks.of_this_process(self._options)

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""
        StagedModel.open(model_config.model)

    @logging_like(_VLLM_LOG)
    def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        speculative = vllm_config.speculative_config
        self._is_draft = bool(speculative) and model_config is speculative.draft_model_config
        self._is_draft = self._is_draft and model_config is not speculative.target_model_config
        # For a draft, vllm_config.model_config is the draft's own.
        if self._is_draft and model_config.model != speculative.target_model_config.model:
            target = speculative.target_model_config.model
            fetchers = read_manifest(Path(target)).demands if is_staged(target) else ()
            self._policy = self._users_policy = self._policy.joined(fetchers).for_companion()
        if self._is_draft and not is_staged(model_config.model):
            if self._policy.demands:
                with self._ranks.reporting():
                    raise unverifiable(f"The draft model {model_config.model!r}")
            # A draft from the Hub or from a disk inherits our load format, but is none of ours.
            stock = weight_files.stock_loader(self.load_config)
            return stock.load_model(vllm_config, model_config, *args, **kwargs)
        # By the target's config, because vLLM hides the other stages from a draft.
        self._on_last_stage_only = (
            self._is_draft and speculative.target_parallel_config.pipeline_parallel_size > 1
        )
        target = Ranks.latest  # A draft's config hides nodes and replicas too.
        self._ranks = Ranks.of(
            vllm_config.parallel_config, self._options, self._pod_ranks, together=not self._is_draft
        )
        if self._is_draft and target:
            self._ranks.label, self._ranks.local = target.label, target.local
        self._ranks.progress.begin_boot_step("model")
        model = super().load_model(vllm_config, model_config, *args, **kwargs)
        if vllm_config.lora_config:
            shield_base_requests(model)
        return model

    @logging_like(_VLLM_LOG)
    def load_weights(self, model: Any, model_config: Any) -> None:
        with self._ranks.reporting():
            staged = self._ranks.agree(lambda: self._open(model_config))
            with self._ranks.finishing_together():
                if self._options.device_ring:
                    self._destination = device.destination_for(model, model_config)
                if staged.manifest.kind == "presharded":
                    weight_files.load_presharded(staged, model, model_config, self.load_config, self._stream)
                else:
                    self._fill(staged, model, model_config)
        self._destination = None
        assert self._proof
        self._policy = self._proof.policy.pinned_to(staged.revision)
        self._checkpoint = self._checkpoint_of(staged)
        self._ranks = Ranks.of_this_process(self._options)  # Not every rank need join a later read.
        _LOADERS[model] = self

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        """vLLM reads a checkpoint again through this. Before 0.36, a reload has no other way in."""
        first, asked = _LOADERS.get(model, self), sys._getframe(1).f_locals
        if first._checkpoint is None or "is_checkpoint_format" not in asked:
            return first._read_again(model_config, model)
        return reloading.through_the_model(first._admit, asked, first._checkpoint.groups)

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: Any, *, is_checkpoint_format: bool = True
    ) -> None:
        """From vLLM 0.36."""
        from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

        _LOADERS[model]._admit(model_config, model, is_checkpoint_format)(
            lambda weights: reload_weights_from_iterator(
                vllm_config, model, weights, True, model_config=model_config
            )
        )

    def _checkpoint_of(self, staged: StagedModel) -> Checkpoint:
        if self._is_draft:
            others = (loader._checkpoint for loader in _LOADERS.values())
            return next((c for c in others if c and c.staged.path == staged.path), Checkpoint(staged))
        groups = (get_tp_group, get_pcp_group, get_pp_group) if self._ranks.together else ()
        return Checkpoint(staged, [group() for group in groups])

    @logging_like(_VLLM_LOG)
    def _admit(self, model_config: Any, model: Any, is_checkpoint_format: bool) -> Reload:
        """Refuses a reload, or returns the function that carries it out."""
        checkpoint = self._checkpoint
        assert checkpoint
        old, policy = checkpoint.staged, self._policy

        def open_model() -> StagedModel:
            staged = open_cached(model_config.model, self._options.state_dir)
            check_kind(staged, "model")
            sharing = [each for each, loader in _LOADERS.items() if loader._checkpoint is checkpoint]
            reloading.check_fit(old, staged, sharing, is_checkpoint_format)
            proof = prove(staged, policy.pinned_to(self._users_policy.revision))
            if not self._options.node_cache or staged.path != old.path:  # The cache may outlast the store.
                run_blocking(reloading.check_store(proof, self._options.timeout))
            return proof.staged

        checkpoint.admit(model_config, open_model, draft=self._is_draft)
        self._policy = policy.pinned_to(checkpoint.staged.revision)

        def reload(load: Load) -> Any:
            with logging_like(_VLLM_LOG), self._ranks.reporting(), reloading.stopping_on_failure(model):
                loaded = self._hand_over(self._weights_again(model_config, model), load)
            self._ranks.progress.reloaded(old.manifest.source, checkpoint.staged.manifest.source)
            return loaded

        return reload

    def _read_again(self, model_config: Any, model: Any) -> Weights:
        with logging_like(_VLLM_LOG), self._ranks.reporting():
            yield from self._weights_again(model_config, model)

    def _weights_again(self, model_config: Any, model: Any) -> Weights:
        self._streams = 0  # So that ranks meet again, although some have missed an earlier read.
        unused = filters.in_any_load(model, model_config)
        return self._weights(self._open(model_config), model_config, model, unused)

    def _hand_over(self, weights: Weights, load: Load) -> Any:
        with contextlib.closing(weights):
            with _without_extra_config(self._shared_config):
                # Wrapped, so that a model which drops its iterator early does not close ours.
                loaded = load(item for item in weights)
            for _ in weights:  # Only the stream's end shows that all is verified and unchanged.
                pass
        return loaded

    def _open(self, model_config: Any) -> StagedModel:
        if model_config.model_weights:
            raise ModelstageError(
                Reason.BAD_SETTING,
                f"The weights are set to come from {model_config.model_weights}, not the staged model.",
                "Give vLLM only the staged directory.",
            )
        staged = open_cached(model_config.model, self._options.state_dir)
        check_kind(staged, "model")
        self._proof = prove(staged, self._policy)
        return self._proof.staged

    def _fill(self, staged: StagedModel, model: Any, model_config: Any) -> None:
        unused = filters.in_first_load(staged, model, model_config, self.load_config, draft=self._is_draft)
        with completeness.watching(model) as slots:
            weights = self._weights(staged, model_config, model, unused)
            loaded = self._hand_over(weights, model.load_weights)
        if self._tracks is not None and not self._tracks:
            return
        reported, quantized = None if loaded is None else set(loaded), model_config.quantization is not None
        completeness.check(staged, model, slots, reported, draft=self._is_draft)
        if self._tracks or not quantized:
            try:
                weight_files.stock_loader(self.load_config).track_weights_loading(model, reported, quantized)
            except ValueError as error:
                raise completeness.incomplete(staged, model, str(error)) from None

    def _weights(self, staged: StagedModel, model_config: Any, model: Any, unused: filters.Unused) -> Weights:
        def stream(reads: list[ShardRead], owners: Mapping[str, str] | None) -> Iterator[tuple[str, Any]]:
            if owners is not None:
                names = (tensor.name for read in reads for tensor in read.tensors)
                reads = filters.without(reads, {name for name in names if unused(owners.get(name, name))})
            return self._stream(reads)

        demanded = bool(self._proof and self._proof.evidence.demands)
        return weight_files.all_weights(
            staged, model, model_config, self.load_config, stream, draft=self._is_draft, demanded=demanded
        )

    def _stream(self, reads: list[ShardRead]) -> Weights:
        # Late, as every vLLM process imports this module and only workers stream.
        from modelstage.streaming.tensors import Rank, stream_tensors

        assert self._proof
        self._streams += 1
        local = self._ranks.local
        rank = Rank(
            label=self._ranks.label,
            local=local,
            sharing=min(local, get_tp_group().world_size) if self._on_last_stage_only else local,
            purpose=f"{'draft' if self._is_draft else 'model'} {self._streams}{self._ranks.engine}",
        )
        yield from stream_tensors(
            self._proof, reads, self._options, self._ranks.progress, rank, self._destination
        )


@contextlib.contextmanager
def _without_extra_config(load_config: Any) -> Iterator[None]:
    """Some models build a default loader from the engine's config, and it refuses options such as ours."""
    extra = load_config.model_loader_extra_config
    load_config.model_loader_extra_config = {}
    try:
        yield
    finally:
        load_config.model_loader_extra_config = extra
