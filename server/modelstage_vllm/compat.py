"""Whether this environment can serve. `python -m modelstage_vllm.compat` fails an image build if not."""

import functools
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Mapping

from modelstage.errors import ModelstageError, Reason

# From the first, up to but not including the second. The server extra in pyproject.toml says the same.
SUPPORTED = {
    "vllm": ((0, 32), (0, 37)),
    "runai-model-streamer": ((0, 18), (0, 19)),
    "runai-model-streamer-s3": ((0, 18), (0, 19)),
}
# The same for `modelstage_vllm.ray`, and the ray extra.
WITH_RAY = {"ray": ((2, 60), (2, 61)), "vllm": ((0, 32), (0, 33))}
STREAMER = ("runai-model-streamer", "runai-model-streamer-s3")


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_installed(distribution: str) -> bool:
    return importlib.util.find_spec(distribution.replace("-", "_")) is not None


def require(*distributions: str) -> None:
    if missing := [name for name in distributions if not is_installed(name)]:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"{missing[0]} is not installed.",
            "Install modelstage with its `server` extra, or with `stream` beside your own vLLM.",
        )


def untested(ranges: Mapping[str, tuple[tuple[int, int], tuple[int, int]]] = SUPPORTED) -> list[str]:
    """A sentence for each dependency that is missing or outside the tested range."""
    problems = []
    for name, (first, beyond) in ranges.items():
        version = version_of(name)
        if not first <= tuple(map(int, re.findall(r"\d+", version or "")[:2])) < beyond:
            span = f">={first[0]}.{first[1]},<{beyond[0]}.{beyond[1]}"
            problems.append(f"modelstage is tested with {name}{span}, and found {version or 'none'}.")
    return problems


@functools.cache
def is_tested() -> bool:
    """Whether we may count on how this vLLM works inside, where a mistake would go unnoticed."""
    return not untested({"vllm": SUPPORTED["vllm"]})


if __name__ == "__main__":
    sys.exit("\n".join(untested()) or None)
