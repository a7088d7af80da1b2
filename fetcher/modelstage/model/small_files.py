"""The last decision, from the small files' content: whether vLLM could use them."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import contents, json_files, memory, text_files, vllm_files
from modelstage.model.headers import LENGTH_BYTES, header_length, parse_header
from modelstage.model.limits import MAX_DIGEST_LIST_BYTES, MAX_INDEX_BYTES
from modelstage.model.listing import StoredObject
from modelstage.model.paths import EVIDENCE_FILES
from modelstage.model.plan import Plan
from modelstage.system.sizes import KIB, MIB

Read = Callable[[str, int], bytes]
"""Gives the first so many bytes of a planned file."""

_LARGEST_TEXT = 16 * MIB  # Of a larger one, only the start is checked.
_COPIES_OF_EVIDENCE = 3  # Its bytes, and what is parsed from them.
# vLLM has its own code for most models, and then never opens theirs.
_NOT_A_MODEL = "(?!AutoModel)"
_NO_TOKENIZER = "There is no tokenizer here. vLLM will need --tokenizer or --skip-tokenizer-init."


def bytes_to_check(plan: Plan, path: str) -> int:
    """How much of a file `check_small_files` reads, a safetensors header aside."""
    return _bytes_read(path, plan.files[path].size)


def budget_for(
    files: Mapping[str, StoredObject], shards: Mapping[str, StoredObject], skipped: Collection[str]
) -> memory.MemoryBudget:
    """Charged with all that the listing foretells. `check` holds what it reads of every file at once."""
    budget = memory.MemoryBudget()
    budget.keep(memory.listing_cost(files, shards, skipped), "its keys")
    for path in files.keys() & EVIDENCE_FILES:
        budget.keep(_COPIES_OF_EVIDENCE * min(files[path].size, MAX_DIGEST_LIST_BYTES), path)
    sizes = {path: _bytes_read(path, stored.size) for path, stored in files.items()}
    if largest := max(sizes, key=sizes.__getitem__, default=None):
        what = f"{largest} and the other small files"
        budget.keep(sum(sizes.values()), what)
        budget.step(sizes[largest], what)
    return budget


def budget_after(plan: Plan) -> memory.MemoryBudget:
    """Charged with all that stays in memory once the plan is made."""
    budget = budget_for(plan.files, {path: shard.stored for path, shard in plan.shards.items()}, plan.skipped)
    for path, shard in plan.shards.items():
        budget.keep(len(shard.header.raw) + memory.names_cost(shard.skip), f"the header of {path}")
    return budget


def check_small_files(plan: Plan, read: Read) -> list[str]:
    """Raises for what vLLM could not load. Returns warnings for what it might do without."""

    def content(path: str) -> bytes:
        return read(path, bytes_to_check(plan, path))

    @functools.cache
    def load(path: str) -> Any:
        if path not in plan.files or not _is_checked_json(path, plan.files[path].size):
            return None
        try:
            if path == "modules.json":
                return json_files.read_modules(content(path), path)
            return json_files.read_members(content(path), path, vllm_files.CONFIG_MEMBERS)
        except ModelstageError as error:
            if error.reason is not Reason.JSON_INVALID:
                raise
            return None  # Whether that matters is decided below.

    def code_for(classes: str) -> set[str]:
        return {
            m for path in vllm_files.CONFIGS_WITH_CODE for m in vllm_files.code_named(load(path), classes)
        }

    needed = vllm_files.files_read(plan, load)
    entry_points = code_for("")
    code = text_files.with_imports(code_for("AutoTokenizer"), plan.files, content)
    if plan.kind != "adapter":
        opened = code_for("AutoTokenizer" if plan.kind == "tokenizer" else _NOT_A_MODEL)
        needed |= text_files.with_imports(opened, plan.files, content)
        if "tokenizer.json" not in plan.files:
            needed |= {
                p for p in text_files.files_quoted(code, plan.files, content) if not p.endswith(".json")
            }
    budget = budget_after(plan)
    warnings = []
    for path, stored in plan.files.items():
        contents.check_not_placeholder(start := read(path, min(stored.size, KIB)), path)
        if path.endswith(".safetensors"):
            _check_weights(path, stored.size, header_length(start, stored.size, path), read, budget)
            continue
        if path in needed and text_files.mark_becomes_text(start, path):
            warnings.append(
                f"{path} begins with a byte order mark, which vLLM takes for text. Save it without."
            )
        try:
            _check_text(content(path), path, stored.size, entry_point=path in entry_points)
        except ModelstageError as error:
            if path in needed:
                raise
            warnings.append(f"{error.problem} vLLM is not known to read it for this model.")
    if "modules.json" in needed:
        check_modules(load("modules.json"), plan.files)
    for path in vllm_files.CONFIGS_WITH_CODE:
        for module in sorted(vllm_files.code_named(load(path)) - plan.files.keys()):
            warnings.append(f"auto_map in {path} names {module}, which is missing.")
    filled = {path for path, stored in plan.files.items() if stored.size}
    warnings += [f"{path} is empty." for path in sorted(needed - filled) if text_files.is_text(path)]
    tokenizer_class = (load("tokenizer_config.json") or {}).get("tokenizer_class")
    if plan.kind != "adapter" and not text_files.has_vocabulary(filled, tokenizer_class, code, content):
        warnings.append(_NO_TOKENIZER)
    return warnings


def check_modules(modules: Any, paths: Collection[str]) -> None:
    if missing := vllm_files.missing_modules(modules, paths):
        raise ModelstageError(
            Reason.FILE_MISSING,
            f"modules.json needs {abbreviate(missing)}, which is missing.",
            "Upload the model with its sub-folders.",
            path=missing[0],
        )


def _check_weights(path: str, size: int, length: int, read: Read, budget: memory.MemoryBudget) -> None:
    what = f"the header of {path}"
    budget.keep(length, what)
    budget.step(length, what)
    header = read(path, length)
    budget.step(memory.header_cost(header[LENGTH_BYTES:]), what)
    parse_header(header, size, path)


def _check_text(data: bytes, path: str, size: int, *, entry_point: bool) -> None:
    if _is_checked_json(path, size):
        json_files.check_json(data, path)
    elif vllm_files.may_be_read(path):
        if fault := contents.text_fault(data, whole=False):
            raise json_files.invalid_json(path, fault)
    elif fault := text_files.fault_in(data, path, whole=len(data) == size, entry_point=entry_point):
        raise contents.unreadable_text(path, fault)


def _bytes_read(path: str, size: int) -> int:
    whole = _is_checked_json(path, size) or (size <= _LARGEST_TEXT and text_files.is_text(path))
    return size if whole else min(size, KIB)


def _is_checked_json(path: str, size: int) -> bool:
    return size <= MAX_INDEX_BYTES and vllm_files.may_be_read(path)
