"""The last decision, from the small files' content: whether vLLM could use them."""

from collections.abc import Callable
from typing import Any

from modelstage.errors import ModelstageError, Reason, abbreviate
from modelstage.model import contents, vllm_files
from modelstage.model.headers import header_length, parse_header
from modelstage.model.layout import has_tokenizer
from modelstage.model.limits import MAX_INDEX_BYTES
from modelstage.model.plan import Plan
from modelstage.system.sizes import KIB

Read = Callable[[str, int], bytes]
"""Gives the first so many bytes of a planned file."""

_CONFIGS_WITH_CODE = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def bytes_to_check(plan: Plan, path: str) -> int:
    """How much of a file `check_small_files` reads, a safetensors header aside."""
    size = plan.files[path].size
    return size if _is_checked_json(plan, path) else min(size, KIB)


def check_small_files(plan: Plan, read: Read) -> list[str]:
    """Raises for what vLLM could not load. Returns warnings for what it might do without."""

    def load(path: str) -> Any:
        try:
            whole = path in plan.files and _is_checked_json(plan, path)
            return contents.load_json(read(path, plan.files[path].size), path) if whole else None
        except ModelstageError as error:
            if error.reason is not Reason.JSON_INVALID:
                raise
            return None  # Whether that matters is decided below.

    needed = vllm_files.files_read(plan, load)
    warnings = []
    for path, stored in plan.files.items():
        data = read(path, bytes_to_check(plan, path))
        contents.check_not_placeholder(data[:KIB], path)
        if path.endswith(".safetensors"):
            parse_header(read(path, header_length(data, stored.size, path)), stored.size, path)
        elif _is_checked_json(plan, path):
            try:
                contents.check_json(data, path)
            except ModelstageError as error:
                if path in needed:
                    raise
                warnings.append(f"{error.problem} vLLM is not known to read it for this model.")
    if "modules.json" in needed and (missing := vllm_files.missing_modules(load("modules.json"), plan.files)):
        raise ModelstageError(
            Reason.FILE_MISSING,
            f"modules.json needs {abbreviate(missing)}, which is missing.",
            "Upload the model with its sub-folders.",
            path=missing[0],
        )
    # Only a warning: vLLM has its own code for most models, and then never looks for theirs.
    for path in _CONFIGS_WITH_CODE:
        for module in vllm_files.missing_code(load(path), plan.files):
            warnings.append(f"auto_map in {path} names {module}, which is missing.")
    if plan.shards and not has_tokenizer(plan.files):
        warnings.append("There is no tokenizer here. vLLM will need --tokenizer or --skip-tokenizer-init.")
    return warnings


def _is_checked_json(plan: Plan, path: str) -> bool:
    return plan.files[path].size <= MAX_INDEX_BYTES and vllm_files.may_be_read(path)
