"""Tensors are the model's own, although they come through a window that is used again."""

import itertools
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from modelstage import stage
from modelstage.streaming import tensors as streaming
from modelstage.streaming.tensors import Destination, Rank
from modelstage.streaming.tuning import WINDOW
from modelstage.system.sizes import KIB, MIB
from testbed.checkpoints import hash_tensors, small_files, tensor_hashes, write_files
from tests.server.streaming.load import stream_model
from tests.server.streaming.test_process import descriptors

HOST = torch.device("cpu")
# Some share a piece, some have one each, and one has three and is ten times the window.
SIZES = [*[3 * MIB, 4 * KIB, 0, 100 * KIB + 1, 900 * KIB] * 3, 40 * MIB + 7, *[2 * MIB, 300 * KIB] * 3]


@pytest.fixture(scope="module")
def files():
    noise = torch.Generator().manual_seed(0)
    tensors = {
        f"t{n:02}": torch.randint(1, 255, (size,), dtype=torch.uint8, generator=noise)
        for n, size in enumerate(SIZES)
    }
    return small_files() | {"model.safetensors": save(tensors)}


@pytest.fixture
def staged(files, setenv, tmp_path):
    setenv({WINDOW: 4 * MIB})
    return stage(write_files(files, tmp_path))


def window_mappings():
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    ends = (words[0].split("-") for words in lines if "/memfd:modelstage-window" in words)
    return {range(int(start, 16), int(end, 16)) for start, end in ends}


def in_the_window(tensor):
    return any(tensor.data_ptr() in mapping for mapping in window_mappings())


@pytest.mark.parametrize(
    "keep",
    [lambda t: t, lambda t: t[:].view(1, -1) if len(t) else t, lambda t: t.numpy(), lambda t: t.data],
    ids=["tensor", "view", "numpy", "data"],
)
def test_what_the_model_keeps_stays_right_and_only_the_last_holds_the_window(keep, staged, files):
    mappings, open_files = window_mappings(), descriptors()
    kept = [(name, keep(tensor)) for name, tensor in stream_model(staged)]
    assert hash_tensors((name, torch.as_tensor(each)) for name, each in kept) == tensor_hashes(files)
    kept.pop()
    assert window_mappings() <= mappings
    assert not [target for _, target in descriptors() - open_files if "memfd" in target]


def test_ranks_share_what_they_keep_within_a_quarter_of_the_free_memory(staged, files, setenv, monkeypatch):
    monkeypatch.setattr(streaming, "memory_headroom", lambda: 32 * MIB)
    setenv({WINDOW: -1})  # The other rank comes only afterwards.
    first, second = (stream_model(staged, rank=Rank(label=label, local=2, sharing=2)) for label in "01")
    kept = list(itertools.islice(first, 16))
    assert [in_the_window(kept[number][1]) for number in (0, 5, 10, 15)] == [False, True, True, True]
    kept += itertools.islice(first, len(SIZES) - 16)
    assert hash_tensors(second) == tensor_hashes(files)
    assert list(first) == []
    assert [name for name, tensor in kept[:-1] if len(tensor) and in_the_window(tensor)] == []
    assert hash_tensors(kept) == tensor_hashes(files)


def test_one_of_the_tensors_of_a_piece_can_be_kept_with_what_was_written_to_it(staged):
    kept = [tensor.fill_(7) for name, tensor in stream_model(staged) if name in ("t01", "t08", "t15")]
    assert [(len(tensor), int(tensor.min()), int(tensor.max())) for tensor in kept] == [
        (SIZES[number], 7, 7) for number in (1, 8, 15)
    ]


def test_a_write_shows_neither_in_the_next_tensor_nor_to_another_rank(staged, files, setenv):
    def then_zeroed(stream):
        for name, tensor in stream:
            yield name, tensor.clone()
            tensor.zero_()

    setenv({WINDOW: -1})  # The second rank gets the very pages that the first had.
    first, second = (stream_model(staged, rank=Rank(label=label, local=2, sharing=2)) for label in "01")
    assert hash_tensors(itertools.islice(zeroing := then_zeroed(first), len(SIZES))) == tensor_hashes(files)
    assert hash_tensors(second) == tensor_hashes(files)
    assert list(zeroing) == []


def test_the_window_is_used_again_and_grows_only_for_a_larger_tensor(staged):
    def allocated():
        links = (
            f"/proc/self/fd/{n}" for n, target in descriptors() - before if "modelstage-window" in target
        )
        return max(Path(link).stat().st_blocks * 512 for link in links)

    before = descriptors()
    peaks = [allocated() for _ in stream_model(staged)]
    assert peaks[8] <= 12 * MIB
    assert 40 * MIB < max(peaks) <= 52 * MIB


@pytest.mark.parametrize("pins", [True, False])
def test_a_device_gets_copies(pins, staged, files):
    mappings = window_mappings()
    kept = []
    for name, tensor in stream_model(staged, destination=Destination(HOST, pins)):
        assert not in_the_window(tensor)
        kept.append((name, tensor))
    assert window_mappings() <= mappings
    assert hash_tensors(kept) == tensor_hashes(files)


@pytest.mark.parametrize(("hip", "pins"), [(None, True), ("7.0", False)], ids=["CUDA", "ROCm"])
def test_the_window_is_not_pinned_on_rocm_whose_devices_are_also_called_cuda(hip, pins, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert Destination.named("meta") == Destination(torch.device("meta"), pins)


def test_all_stay_on_the_host_if_the_devices_share_is_small_beside_the_largest(staged):
    stream = stream_model(staged, destination=Destination(HOST, most_bytes=41 * MIB))
    assert {in_the_window(tensor) for _, tensor in stream if len(tensor)} == {True}


@pytest.mark.parametrize("keeps", [False, True])
def test_only_a_model_that_keeps_its_tensors_fills_the_devices_share_and_then_gets_views(
    keeps, staged, files
):
    share, kept, copied = streaming._ROOM * 3 * MIB, [], 0
    expected = {name: value for name, value in tensor_hashes(files).items() if name != "t15"}
    destination = Destination(HOST, most_bytes=share)
    for name, tensor in stream_model(staged, wanted=expected.__contains__, destination=destination):
        kept.append((name, tensor if keeps else tensor.clone()))
        copied += 0 if in_the_window(tensor) else len(tensor)
    assert hash_tensors(kept) == expected
    if keeps:
        assert share - 3 * MIB < copied <= share
    else:
        assert copied == sum(SIZES) - SIZES[15] > share


def test_a_model_that_keeps_very_many_tensors_gets_copies(staged, files, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_KEPT", 2)
    kept = [(*item, in_the_window(item[1])) for item in stream_model(staged)]
    assert hash_tensors(item[:2] for item in kept) == tensor_hashes(files)
    assert kept[0][2]
    assert not any(is_view for *_, is_view in kept[-6:])
