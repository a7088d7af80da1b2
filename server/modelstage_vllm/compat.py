"""The releases that we have tested, and what any other must offer.

`python -m modelstage_vllm.compat [adapters] [ray]` names what an untested release lacks, and then fails.
"""

import ast
import functools
import importlib.metadata
import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

from modelstage.errors import ModelstageError, Reason
from modelstage.status.logs import log, log_to_stderr

STREAMER = ("runai-model-streamer", "runai-model-streamer-s3")
TESTED = {"vllm": ((0, 32), (0, 36))} | dict.fromkeys(STREAMER, ((0, 18), (0, 18)))
"""The first and the last tested release of each."""
VLLM_BY_RAY = {(2, 60): (0, 32), (2, 61): (0, 34)}
"""Ray's LLM libraries fit few vLLM releases."""

_LOADERS = "vllm.model_executor.model_loader"
_BINDING = (
    "S3Credentials",
    "runai_start",
    "runai_set_credentials",
    "runai_request",
    "runai_response",
    "runai_response_str",
)
# A module of ours stands for all that it imports at its top. Inherited methods must be named.
NEEDS = {
    "server": (
        "modelstage_vllm.plugin",
        "runai_model_streamer.safetensors_streamer.safetensors_pytorch.safetensors_to_torch_dtype",
        *(f"runai_model_streamer.libstreamer.libstreamer.{name}" for name in _BINDING),
        f"{_LOADERS}.runai_streamer_loader.RunaiModelStreamerLoader.load_model",
        f"{_LOADERS}.runai_streamer_loader.RunaiModelStreamerLoader.load_weights",
        f"{_LOADERS}.default_loader.DefaultModelLoader.track_weights_loading",
    ),
    "adapters": tuple(f"modelstage_vllm.adapters.{name}" for name in ("on_demand", "resolver", "worker")),
    "ray": ("modelstage_vllm.ray.callback", "ray.serve.llm.LLMConfig", "ray.data.llm.build_processor"),
}


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(distribution: str) -> tuple[int, ...]:
    """Major and minor. A nightly build, such as 0.36.1rc1.dev9, is on its way to the next and sorts above."""
    version = version_of(distribution) or ""
    return (*map(int, re.findall(r"\d+", version)[:2]), *([1] if ".dev" in version else []))


def is_installed(distribution: str) -> bool:
    return importlib.util.find_spec(distribution.replace("-", "_")) is not None


def require(*distributions: str) -> None:
    if absent := [name for name in distributions if not is_installed(name)]:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"{absent[0]} is not installed.",
            "Install modelstage with its `server` extra, or with `stream` beside your own vLLM.",
        )


@functools.cache
def untested() -> list[str]:
    """The dependencies that are missing or outside the tested range."""
    return [name for name, (first, last) in TESTED.items() if not first <= _release(name) <= last]


def is_tested() -> bool:
    """Whether we may count on how this vLLM works inside, where a mistake would go unnoticed."""
    return "vllm" not in untested()


def is_tested_on_ray() -> bool:
    return (_release("ray"), _release("vllm")) in VLLM_BY_RAY.items()


@functools.cache
def warn_if_untested() -> None:
    for name in filter(version_of, untested()):
        message = f"modelstage is not tested with {name} {version_of(name)}."
        if name == "vllm":
            message += " To be safe, it forks no process and skips no tensor, so starts are slower."
        log.warning("untested_version", message=message)


def check(*features: str) -> None:
    """Refuse an untested release that lacks something. Another process imports it, and only then."""
    if not untested():
        return
    result = subprocess.run([sys.executable, "-P", "-m", __name__, *features], capture_output=True, text=True)
    if result.returncode:
        lines = result.stderr.splitlines() or [f"Its check ended with {result.returncode}."]
        cause = next((line for line in lines if line.startswith("Missing")), lines[-1])
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"modelstage cannot work with vLLM {version_of('vllm')}. {cause}",
            "Upgrade modelstage, or use vLLM {}.{}.".format(*TESTED["vllm"][1]),
        )


def missing(*features: str) -> list[str]:
    """What the server and these features need from vLLM, Ray or the streamer, and cannot import."""
    names = [name for key in ("server", *features) for name in NEEDS.get(key, ())]
    lacking: set[str] = set()
    seen: set[Path] = set()
    while names:
        name = names.pop()
        if name.startswith("modelstage_vllm"):
            path = Path(__file__).parents[1].joinpath(*name.split("."))  # A module, or a name in one.
            sources = {path.with_suffix(".py"), path.parent.with_suffix(".py")}
            for source in filter(Path.exists, sources - seen):
                seen.add(source)
                imports = [n for n in ast.parse(source.read_text()).body if isinstance(n, ast.ImportFrom)]
                names += [f"{each.module}.{alias.name}" for each in imports for alias in each.names]
        elif name.startswith(("vllm", "ray", "runai")):
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                lacking.add(name)
    return sorted(lacking)


if __name__ == "__main__":
    log_to_stderr()
    warn_if_untested()
    doubtful = untested() or ("ray" in sys.argv and not is_tested_on_ray())
    if doubtful and (lacking := missing(*sys.argv[1:])):
        sys.exit(f"Missing: {', '.join(lacking)}.")
