"""The warm cache's entries in the store, and the facts that make one valid.

vLLM checks its own keys too. Ours find an entry, or explain a miss.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError
from modelstage.model.listing import StoredObject
from modelstage.staged import StagedModel
from modelstage.stores.interface import Store
from modelstage.system.sizes import MIB
from modelstage.system.tasks import gather_or_cancel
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
FORMAT = 1
_COMPARED_ENTRIES = 50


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


@dataclass(frozen=True, kw_only=True)
class Entry:
    """KEY.json: the facts that a cache is for, the digest of its archive, and perhaps a signature of both."""

    format: int = FORMAT
    facts: Facts
    sha256: str
    signature: str | None = None


async def download_archive(store: Store, stored: StoredObject, path: Path) -> str:
    """Returns the SHA-256 of what arrived."""
    digest = hashlib.sha256()
    with path.open("wb") as file:

        def write(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        await store.copy(stored, write)
    return digest.hexdigest()


async def read_entry(store: Store, stored: StoredObject) -> Entry:
    if stored.size > MIB:
        raise ValueError(f"{stored.key} is too large for an entry")
    entry = msgspec.json.decode(await store.read(stored), type=Entry)
    if entry.format != FORMAT:
        raise ValueError(f"{stored.key} has format {entry.format}, and this modelstage reads {FORMAT}")
    return entry


async def differences_from_nearest(store: Store, objects: dict[str, StoredObject], facts: Facts) -> list[str]:
    async def compare(stored: StoredObject) -> list[str]:
        try:
            return differences(facts, (await read_entry(store, stored)).facts)
        except (ModelstageError, ValueError):
            return []

    entries = [stored for name, stored in objects.items() if name.endswith(".json")][:_COMPARED_ENTRIES]
    found = await gather_or_cancel(map(compare, entries))
    return min(filter(None, found), key=len, default=["the cache is empty"])
