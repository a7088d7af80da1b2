"""The last decision, from the small files' content: whether vLLM could use them."""

from collections.abc import Callable
from pathlib import PurePosixPath

from modelstage.errors import ModelstageError, Reason, some
from modelstage.model import contents
from modelstage.model.headers import header_length, parse_header
from modelstage.model.layout import has_tokenizer
from modelstage.model.limits import MAX_INDEX_BYTES
from modelstage.model.plan import Plan
from modelstage.sizes import KIB

Read = Callable[[str, int], bytes]
"""Gives the first so many bytes of a planned file."""


def bytes_to_review(plan: Plan, path: str) -> int:
    """How much of a file `review` reads, a safetensors header aside."""
    size = plan.files[path].size
    whole = size <= MAX_INDEX_BYTES and contents.is_read_by_vllm(path, plan.files)
    return size if whole else min(size, KIB)


def review(plan: Plan, read: Read) -> list[str]:
    """Raises for what vLLM could not load. Returns warnings for what it might do without."""
    warnings = []
    for path, stored in plan.files.items():
        data = read(path, bytes_to_review(plan, path))
        contents.check_not_placeholder(data[:KIB], path)
        if PurePosixPath(path).suffix == ".safetensors":
            parse_header(read(path, header_length(data, stored.size, path)), stored.size, path)
        elif len(data) == stored.size and contents.is_read_by_vllm(path, plan.files):
            contents.check_json(data, path)
            if path in contents.CONFIGS_WITH_CODE:
                # Only a warning: vLLM has its own code for most models, and then never looks for theirs.
                for module in contents.missing_code(contents.load_json(data, path), plan.files):
                    warnings.append(f"auto_map in {path} names {module}, which is missing.")
            elif path == "modules.json" and plan.kind != "tokenizer":
                _check_modules(data, plan)
    if plan.shards and not has_tokenizer(plan.files):
        warnings.append("There is no tokenizer here. vLLM will need --tokenizer or --skip-tokenizer-init.")
    return warnings


def _check_modules(data: bytes, plan: Plan) -> None:
    if missing := contents.missing_modules(contents.load_json(data, "modules.json"), plan.files):
        raise ModelstageError(
            Reason.FILE_MISSING,
            f"modules.json needs {some(missing)}, which is missing.",
            "Upload the model with its sub-folders.",
        )
