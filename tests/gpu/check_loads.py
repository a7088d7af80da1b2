"""Loads onto DEVICE (cuda) are exact, and how long they take beside the stock streamer's.

Ranks are spread over the GPUs that there are. With SMALL=1, the timed model is tiny.
"""

import hashlib
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import sealed_models
from benchmarks.loads import MEMORY_LIMIT, READS, Job, Load, stage
from testbed.folder_store import folder_server
from testbed.process import run

DEVICE = os.environ.get("DEVICE") or "cuda"
MIB = 1 << 20
WINDOW = 64 * MIB
# For each rank. The driver may keep a little of its own, such as page tables. A window would be more.
DRIVER_SLACK = 16 * MIB
DTYPES = {
    "C64": "complex64",
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
}


@pytest.fixture(scope="session", autouse=True)
def _device():
    if DEVICE not in ("cuda", "cpu"):
        pytest.exit(f"DEVICE is {DEVICE}, but must be cuda or cpu. CUDA_VISIBLE_DEVICES chooses the GPUs.", 2)
    # In another process, so that this one takes no GPU memory.
    probe = [sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"]
    if DEVICE == "cuda" and (result := run(probe, timeout=120)).code:
        cause = result.stderr.strip().rpartition("\n")[2]
        pytest.exit(f"Torch can use no GPU ({cause}). `make test-gpu DEVICE=cpu` checks the host instead.", 2)


def write_shard(path, tensors, random):
    """`tensors` is {name: (dtype, shape)}. Returns what `exact_rank.describe` must say of each."""
    header, expected, body = {}, {}, bytearray()
    for name, (code, shape) in tensors.items():
        dtype = getattr(torch, DTYPES[code])
        size = math.prod(shape) * dtype.itemsize
        data = random.integers(2 if code == "BOOL" else 256, size=size, dtype=np.uint8).tobytes()
        # The header counts F4's values, and torch counts pairs of them.
        stated = [*shape[:-1], 2 * shape[-1]] if code == "F4" else shape
        header[name] = {"dtype": code, "shape": stated, "data_offsets": [len(body), len(body) + size]}
        expected[name] = [str(dtype), shape, hashlib.sha256(data).hexdigest()]
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return expected


@pytest.fixture(scope="session")
def awkward_model(tmp_path_factory):
    """Several windows long. Odd sizes leave tensors unaligned. The ranks keep or change some, by name."""
    root = tmp_path_factory.mktemp("bucket")
    (folder := root / "model").mkdir()
    uses = ("kept", "changed", "dropped")
    codes = [code for code, name in DTYPES.items() if hasattr(torch, name)]
    shards = [
        {f"{use}.{code}": (code, [33, 7]) for code in codes for use in ("kept", "dropped")}
        | {"kept.scalar": ("F32", []), "kept.empty": ("F16", [0, 4])},
        {f"{uses[n % 3]}.small.{n}": ("F16", [n + 1]) for n in range(600)}
        | {f"{uses[n % 3]}.layer.{n}": ("BF16", [1000 + n, 4099]) for n in range(18)},
        {f"{use}.larger_than_the_window": ("U8", [WINDOW + 5 * MIB + 1]) for use in uses[:2]}
        | {f"{use}.last": ("F32", [1024, 1024]) for use in uses},
    ]
    expected, random = {}, np.random.default_rng(0)
    for number, tensors in enumerate(shards, 1):
        expected |= write_shard(folder / f"model-{number:05}-of-00003.safetensors", tensors, random)
    sealed_models.seal(folder)
    with folder_server(root) as store:
        yield store, stage(store.uri(folder), tmp_path_factory.mktemp("staged"), store.env), expected


@pytest.mark.parametrize("device_ring", [True, False], ids=["ring", "no_ring"])
@pytest.mark.parametrize("ranks", [1, 8])
def test_each_rank_gets_every_bit_and_no_gpu_memory_stays_taken(awkward_model, ranks, device_ring):
    store, staged, expected = awkward_model
    job = Job("modelstage", ranks, DEVICE, staged, options={"verify": "require", "device_ring": device_ring})

    sample, result = job.run(
        store.env | {MEMORY_LIMIT: str(WINDOW)}, [Path(__file__).with_name("exact_rank.py")]
    )

    assert not result.named("pinning_off")
    assert len(sample["found"]) == ranks
    for found in sample["found"]:
        assert dict(found["handed"]) == expected
        assert len(found["handed"]) == len(expected)
        assert found["kept"] == {name: tensor for name, tensor in expected.items() if "kept" in name}
        assert found["devices"] == [found["device"]]
        assert (found["left"]["allocated"], found["left"]["reserved"]) == (0, 0)
        assert found["left"]["used"] <= ranks * DRIVER_SLACK


@pytest.mark.parametrize("pinning", ["works", "fails"])
def test_under_vllms_budget_a_model_that_keeps_everything_gets_the_rest_on_the_host(awkward_model, pinning):
    store, staged, expected = awkward_model
    command = [sys.executable, Path(__file__).with_name("keeping_rank.py"), staged, DEVICE, pinning]

    result = run(command, env=store.env | {MEMORY_LIMIT: str(WINDOW)}, timeout=120)

    assert result.code == 0, result
    found = json.loads(result.stdout)
    assert found["tensors"] == {name: each for name, each in expected.items() if ".layer." in name}
    assert 0 < found["copies"] < len(found["tensors"])
    assert bool(result.named("pinning_off")) == (DEVICE == "cuda" and pinning == "fails")


@pytest.fixture(scope="session")
def timed_model():
    folder = sealed_models.layers(small=bool(os.environ.get("SMALL")))
    with folder_server(sealed_models.FOLDER) as store:
        yield store, folder


@pytest.fixture(scope="session")
def table():
    rows = []
    yield rows
    print(f"\n\nOne run each onto {DEVICE}. Only modelstage verifies.")
    print(f"{'Loader':<12} Ranks {'Handed on':<10} Seconds CPU seconds Checkpoints read", *rows, sep="\n")


@pytest.mark.parametrize(
    ("loader", "ranks", "handed_on"),
    [
        *((loader, 1, where) for where in ("host", "device") for loader in ("streamer", "modelstage")),
        # Stock vLLM streams to the device only with one rank, or with `distributed`.
        ("streamer", 8, "host"),
        ("modelstage", 8, "host"),
        ("distributed", 8, "device"),
        ("modelstage", 8, "device"),
    ],
)
def test_each_rank_gets_its_slices_of_real_layers(timed_model, table, tmp_path, loader, ranks, handed_on):
    store, folder = timed_model
    if loader == "distributed" and torch.cuda.device_count() < ranks:
        handed_on = "host"  # NCCL needs a GPU for each rank, so the ranks use gloo.
    load = Load(loader, ranks, device=DEVICE, through_host=handed_on == "host")

    sample = load.run(store, folder, store.uri(folder), tmp_path, {})

    figures = f"{sample['seconds']:7.2f} {sample['cpu_seconds']:11.2f} {sample[READS]:16.2f}"
    table.append(f"{loader:<12} {ranks:5} {handed_on:<10} {figures}  {sample.get('limits', '')}".rstrip())
