"""The facts that make a cache valid. vLLM checks its own keys too; ours find it, or explain a miss."""

import contextlib
import hashlib
import json
import os
import platform
import re
import subprocess
from pathlib import Path

from modelstage.staged import StagedModel
from modelstage_vllm.compat import version_of
from modelstage_vllm.engine.flags import Flags

Facts = dict[str, str]

_PACKAGES = (
    "vllm",
    "torch",
    "triton",
    "transformers",
    "flashinfer-python",
    "deep_gemm",
    "nvidia-cutlass-dsl",
)
_CONFIGS = re.compile(r"(config|params|hf_quant_config|quantize_config)\.json|.*\.py")
# These differ between replicas or are secret, and change no compiled code.
_IDLE_FLAGS = re.compile(
    r"host|port|uds|api-key|hf-token|config|served-model-name|master-(addr|port)|data-parallel-(address|rpc-port)"
    r"|ssl-.*|.*log.*-(level|requests|stats|log|len|outputs)|root-path|middleware|lora-modules|chat-template.*"
    r"|model-loader-extra-config.*|otlp-.*|allowed-.*|kv-events-config.*"
)
_VARIABLES = re.compile(r"(VLLM|TORCHINDUCTOR|TORCH_COMPILE|TORCHDYNAMO|TRITON|FLASHINFER)_.*")
_IDLE_VARIABLES = re.compile(
    r".*(_KEY|_TOKEN|SECRET|PASSWORD|_IP|_HOST|_DIR|_ROOT|_BASE|_PATH)$|.*_(PORT|SERVICE|LOGGING|USAGE)(_.*)?"
)


def gather_facts(staged: StagedModel, flags: Flags) -> Facts:
    """Values that the user chose are kept as digests: anyone who can read the cache can read these."""
    facts = {name: version for name in _PACKAGES if (version := version_of(name))}
    facts |= {"python": platform.python_version(), "device": _device(), "model path": str(staged.path)}
    facts |= {
        path: file.sha256[:16] for path, file in staged.manifest.files.items() if _CONFIGS.fullmatch(path)
    }
    # Format 1 counts the file's switches by their text, also those that are off.
    switches = {name: [str(on)] for name, on in flags.switches_in_file().items()}
    for name, values in (flags.settings() | switches).items():
        if not _IDLE_FLAGS.fullmatch(name):
            facts[f"--{name}"] = _digest(values)[:16]
    for name, value in os.environ.items():
        if _VARIABLES.fullmatch(name) and not _IDLE_VARIABLES.fullmatch(name):
            facts[name] = _digest(value)[:16]
    return facts


def key_of(facts: Facts) -> str:
    return _digest(facts)[:32]


def differences(ours: Facts, theirs: Facts) -> list[str]:
    names = sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    return [f"{name}: {ours.get(name, 'unset')} here, {theirs.get(name, 'unset')} there" for name in names]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _device() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        if lines.strip():
            return "; ".join(sorted(set(lines.strip().splitlines())))
    # Inductor compiles for the very processor that it runs on.
    features = re.search(r"^(flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{platform.machine()} {_digest(features and sorted(features[2].split()))[:16]}"
