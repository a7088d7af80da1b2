"""Which files a model takes its weights from, and how each kind is read: plain, torchao's or pre-sharded.

vLLM's own loaders choose the files, and our stream delivers them.
"""

import contextlib
import dataclasses
import json
import os
import posixpath
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import safetensors.torch
from safetensors import safe_open
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.quantization.torchao import torchao_version_at_least
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader
from vllm.model_executor.model_loader.weight_utils import get_quant_config

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model.headers import LENGTH_BYTES
from modelstage.staged import ShardRead, StagedModel
from modelstage_vllm.engine.model_checks import check_ranks, unverifiable

_TORCHAO_NAMES = "tensor_names"
Stream = Callable[[list[ShardRead], Mapping[str, str] | None], Iterator[tuple[str, Any]]]
"""Streams these shards. The mapping names the weight of each tensor that is only a part of one.

It is None where a prefix is to come, so that the names are not the model's own.
"""


def stock_loader(load_config: Any) -> Any:
    return DefaultModelLoader(
        dataclasses.replace(load_config, load_format="auto", model_loader_extra_config={})
    )


def all_weights(
    staged: StagedModel,
    model: Any,
    model_config: Any,
    load_config: Any,
    stream: Stream,
    *,
    draft: bool,
    demanded: bool,
) -> Generator[tuple[str, Any], None, None]:
    """The main weights, then each of `secondary_weights`. The stock streaming loader ignores both hooks."""
    stock, overrides = stock_loader(load_config), getattr(model, "allow_patterns_overrides", None)
    primary = DefaultModelLoader.Source(str(staged.path), None, allow_patterns_overrides=overrides)
    sources = [primary, *getattr(model, "secondary_weights", ())]
    # All are looked up first, so that a missing one is refused before the long load.
    chosen = [_paths(staged, source, stock, type(model).__name__) for source in sources]
    if demanded and None in chosen:
        raise unverifiable(
            f"{sources[chosen.index(None)].model_or_path!r}, which {type(model).__name__} also loads,"
        )
    if draft and overrides is None:
        chosen[0] = [*(chosen[0] or ()), *_side_files(staged)]
    flattened = is_flattened(model_config, load_config)
    for source, paths in zip(sources, chosen, strict=True):
        if paths is None or not all(path.endswith(".safetensors") for path in paths):
            yield from stock._get_weights_iterator(source)
            continue
        parts = Flattened(staged, paths) if flattened else None
        owners = parts.owners if parts else {}
        tensors = _tensors(staged, paths, stream, None if source.prefix else owners, demanded=demanded)
        with contextlib.closing(tensors):
            for name, tensor in parts.unflattened(tensors) if parts else tensors:
                yield source.prefix + name, tensor
                del tensor


def _tensors(
    staged: StagedModel, paths: list[str], stream: Stream, owners: Mapping[str, str] | None, *, demanded: bool
) -> Generator[tuple[str, Any], None, None]:
    if shards := [path for path in paths if path in staged.manifest.shards]:
        yield from stream(staged.reads(shards), owners)
    for path in (path for path in paths if path not in staged.manifest.shards):
        if demanded:  # Minutes have passed since the directory was verified.
            yield from safetensors.torch.load(staged.content(path, whole=True)).items()
            continue
        with safe_open(staged.path / path, framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118 - not a dict


def _paths(staged: StagedModel, source: Any, stock: Any, model_name: str) -> list[str] | None:
    """The staged paths that a source means. None if it lies elsewhere, such as on the Hub."""
    folder = os.path.relpath(os.path.join(source.model_or_path, source.subfolder or ""), staged.path)
    if not os.path.isdir(source.model_or_path) or folder.split("/")[0] == "..":
        return None
    patterns = source.allow_patterns_overrides
    if folder == "." and patterns is None:
        return staged.main_shards
    # Every shard's header is staged under its name, so vLLM can choose by its own rules.
    with contextlib.suppress(RuntimeError, FileNotFoundError):
        files = stock._prepare_weights(
            source.model_or_path, source.subfolder, None, source.fall_back_to_pt, patterns
        )[1]
        if paths := sorted(
            {os.path.relpath(file, staged.path) for file in files} & staged.manifest.files.keys()
        ):
            return paths
    wanted = (
        posixpath.normpath(posixpath.join(folder, pattern)) for pattern in patterns or ["*.safetensors"]
    )
    raise ModelstageError(
        Reason.WEIGHTS_INCOMPLETE,
        f"{model_name} also loads {' or '.join(wanted)}, which was not staged from {staged.manifest.source}.",
        "Upload it, or stage it with --include if the log shows that it was skipped.",
    )


def _side_files(staged: StagedModel) -> list[str]:
    """Top-level safetensors outside the index, such as mtp.safetensors, which hold a draft's layers."""
    main = set(staged.main_shards)
    top = (path for path in staged.manifest.files if "/" not in path and path.endswith(".safetensors"))
    return [path for path in top if path not in main and not path.startswith("adapter_model")]


def load_presharded(
    staged: StagedModel,
    model: Any,
    model_config: Any,
    load_config: Any,
    stream: Callable[[list[ShardRead]], Iterator[tuple[str, Any]]],
) -> None:
    """Through vLLM's own sharded loader, with our stream beneath it."""
    check_ranks(staged, stages=get_pp_group().world_size, ranks=get_tp_group().world_size)

    class Loader(ShardedStateLoader):  # type: ignore[misc]
        """Reads through our stream."""

        def iterate_over_files(self, paths: list[str]) -> Iterator[tuple[str, Any]]:
            # It found this rank's files by their staged headers.
            reads = staged.reads(sorted(os.path.basename(path) for path in paths))
            names = {tensor.name for read in reads for tensor in read.tensors}
            embeddings = _untied_embeddings(model, model_config, names)
            for name, tensor in stream(reads):
                yield name, tensor
                if name.endswith("lm_head.weight"):
                    yield from ((embedding, tensor) for embedding in embeddings)

    config = dataclasses.replace(load_config, load_format="sharded_state", model_loader_extra_config={})
    try:
        Loader(config).load_weights(model, model_config)
    except (KeyError, ValueError) as error:
        raise ModelstageError(
            Reason.WEIGHTS_INCOMPLETE,
            f"The pre-sharded files of {staged.manifest.source} do not fit this model: {str(error)[:1000]}.",
            "Upload every part, saved by this version of vLLM with these settings.",
        ) from None


def _untied_embeddings(model: Any, model_config: Any, names: set[str]) -> list[str]:
    """A saved state holds tied embeddings once, as the head. Seeing that header, vLLM has untied them."""
    if not model_config.word_embeddings_untied_by_checkpoint:
        return []
    shapes = {n: m.weight.shape for n, m in model.named_modules() if isinstance(m, VocabParallelEmbedding)}
    heads = {shape for name, shape in shapes.items() if name.endswith("lm_head")}
    return [
        f"{name}.weight" for name, shape in shapes.items() if shape in heads and f"{name}.weight" not in names
    ]


def is_flattened(model_config: Any, load_config: Any) -> bool:
    """Whether torchao saved each quantized weight as several tensors, as vLLM's default loader decides it."""
    return load_config.safetensors_load_strategy == "torchao" or bool(
        model_config.quantization == "torchao"
        and getattr(get_quant_config(model_config, load_config), "is_checkpoint_torchao_serialized", False)
        and torchao_version_at_least("0.15.0")
    )


class Flattened:
    """The weights that some files describe. `owners` names the weight that each tensor is a part of."""

    def __init__(self, staged: StagedModel, paths: list[str]) -> None:
        self._source = staged.manifest.source
        self._descriptions = {
            name: text for path in paths for name, text in _descriptions(staged, path).items()
        }
        self._parts = {name: _parts(name, text) for name, text in self._descriptions.items()}
        self.owners = {part: name for name, parts in self._parts.items() for part in parts}

    def unflattened(self, tensors: Iterator[tuple[str, Any]]) -> Generator[tuple[str, Any], None, None]:
        """Each weight as soon as its last part has come. One that is not described is dropped, as in vLLM."""
        from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

        waiting: dict[str, dict[str, Any]] = {}
        for part, tensor in tensors:
            if name := self.owners.get(part):
                waiting.setdefault(name, {})[part] = tensor
                if len(waiting[name]) == len(self._parts[name]):
                    metadata = {_TORCHAO_NAMES: json.dumps([name]), name: self._descriptions[name]}
                    yield from unflatten_tensor_state_dict(waiting.pop(name), metadata)[0].items()
            del tensor
        if missing := [part for name in waiting for part in self._parts[name] if part not in waiting[name]]:
            raise ModelstageError(
                Reason.WEIGHTS_INCOMPLETE,
                f"{self._source} holds quantized weights without their {abbreviate(missing)}.",
                "Upload the missing shard and the index.",
            )


def _descriptions(staged: StagedModel, path: str) -> dict[str, str]:
    with (staged.path / path).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
    try:
        metadata = header["__metadata__"]
        return {name: metadata[name] for name in json.loads(metadata[_TORCHAO_NAMES])}
    except (KeyError, TypeError, ValueError):
        raise ModelstageError(
            Reason.SHARD_CORRUPT,
            f"The config of {staged.manifest.source} names torchao, but {path} lacks torchao's metadata.",
            "Save the model again with transformers. A tool that splits or merges shards drops the metadata.",
            path=path,
        ) from None


def _parts(name: str, description: str) -> list[str]:
    module, _, weight = name.rpartition(".")
    suffixes = json.loads(description).get("_tensor_data_names")
    return [f"{module}._{weight}_{suffix}" for suffix in suffixes] if suffixes else [name]
