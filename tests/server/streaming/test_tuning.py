import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage import ModelstageError, Reason
from modelstage.stores.s3.store import S3Store
from modelstage.system.sizes import GIB, MIB
from modelstage_vllm.streaming.tuning import Host, for_collective, tune

SMALL = Host(cores=2, memory=20 * GIB, ranks=1)
GPU_NODE = Host(cores=96, memory=1000 * GIB, ranks=1)


def window(tuning):
    return tuning.clients * tuning.in_flight_mib * MIB


def tuned(host=SMALL, latency=0.002, largest=200 * MIB, total=15 * GIB):
    return tune(host, S3Store.in_flight_variable, latency=latency, largest=largest, total=total)


def test_two_cores_get_a_small_stream_whatever_the_models_size():
    assert tuned().peak_memory(200 * MIB, 15 * GIB) < GIB
    assert tuned(total=150 * GIB) == tuned()


def test_a_big_node_keeps_enough_in_flight_for_100_gbit_from_s3():
    tuning = tuned(GPU_NODE, latency=0.03)
    seconds_per_part = 0.03 + 8 * MIB / 80e6
    assert window(tuning) / seconds_per_part >= 12e9
    assert tuning.ring > 2 * window(tuning)


def test_a_near_store_gets_larger_requests_and_as_many_at_once(setenv):
    near, far = tuned(GPU_NODE, latency=0.009), tuned(GPU_NODE, latency=0.01)
    assert (near.request_bytes, far.request_bytes) == (16 * MIB, 8 * MIB)
    assert window(near) / near.request_bytes == pytest.approx(window(far) / far.request_bytes, rel=0.2)
    setenv({"RUNAI_STREAMER_CHUNK_BYTESIZE": 5 * MIB})
    assert tuned().request_bytes == 5 * MIB


def test_latency_widens_the_window_and_ranks_share_it():
    assert window(tuned(latency=0.1)) > 2 * window(tuned(latency=0.01))
    eight = tuned(Host(cores=96, memory=1000 * GIB, ranks=8), latency=0.03)
    assert window(eight) < window(tuned(GPU_NODE, latency=0.03)) / 6


@settings(derandomize=True, deadline=None)
@given(
    cores=st.integers(1, 256),
    memory=st.integers(0, 64 * GIB),
    ranks=st.integers(1, 8),
    latency=st.floats(0, 1),
    largest=st.integers(1, 4 * GIB),
)
def test_all_ranks_together_fit_the_limit_or_the_load_is_refused(cores, memory, ranks, latency, largest):
    total = 100 * largest
    least = ranks * (2 * largest + 24 * MIB)
    host = Host(cores=cores, memory=memory, ranks=ranks)
    if memory < 2 * largest * ranks:
        with pytest.raises(ModelstageError, match="memory_too_small"):
            tuned(host, latency, largest, total)
    elif memory > least + ranks * 8 * MIB:
        tuning = tuned(host, latency, largest, total)
        assert tuning.ring >= largest
        assert ranks * tuning.peak_memory(largest, total) <= memory


@pytest.mark.parametrize("cores", [32, 96])
def test_a_low_file_limit_costs_clients_and_not_requests(cores):
    free = Host(cores=cores, processors=cores, memory=100 * GIB, ranks=1)
    tuning = tuned(dataclasses.replace(free, descriptors=1000, file_ceiling=1024), latency=0.03)
    requests = window(tuning) // tuning.request_bytes
    assert cores + tuning.clients * (cores + 17) + requests < 1000
    assert window(tuning) >= 0.9 * window(tuned(free, latency=0.03))


@pytest.mark.parametrize(("limit", "settings"), [(48, {}), (1024, {"RUNAI_STREAMER_OBJ_CONCURRENCY": 17})])
def test_a_file_limit_that_cannot_work_is_named(limit, settings, setenv):
    setenv(settings)
    with pytest.raises(ModelstageError, match=r"^file_limit_too_low"):
        tuned(dataclasses.replace(SMALL, descriptors=limit - 10, file_ceiling=limit))


def test_a_collective_gets_the_ring_of_all_its_ranks_as_far_as_one_alone_could_hold_it(setenv):
    def both(memory):
        host = Host(cores=96, memory=memory, ranks=8)
        return tuned(host), for_collective(tuned(host), host, 8, largest=200 * MIB, total=15 * GIB)

    alone, together = both(1000 * GIB)
    assert together.ring == 8 * alone.ring
    alone, together = both(16 * GIB)
    assert together.ring > alone.ring
    assert together.peak_memory(200 * MIB, 15 * GIB) <= 2 * GIB
    setenv({"RUNAI_STREAMER_MEMORY_LIMIT": GIB})
    assert both(1000 * GIB)[1].ring == GIB


def test_what_the_user_sets_wins(setenv):
    setenv({"RUNAI_STREAMER_MEMORY_LIMIT": GIB, "RUNAI_STREAMER_S3_MAX_INFLIGHT_MIB": 40})
    setenv({"RUNAI_STREAMER_CONCURRENCY": 5})
    tuning = tuned()
    assert (tuning.ring, tuning.clients, tuning.in_flight_mib) == (GIB, 5, 40)
    setenv({"RUNAI_STREAMER_OBJ_CONCURRENCY": 7})
    assert tuned().clients == 7


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("MEMORY_LIMIT", "-1", Reason.MEMORY_TOO_SMALL),
        ("MEMORY_LIMIT", "1000", Reason.MEMORY_TOO_SMALL),
        ("MEMORY_LIMIT", "4GB", Reason.BAD_SETTING),
        ("OBJ_CONCURRENCY", "0", Reason.BAD_SETTING),
    ],
)
def test_a_setting_that_cannot_work_is_refused(name, value, reason, setenv):
    setenv({f"RUNAI_STREAMER_{name}": value})
    with pytest.raises(ModelstageError) as caught:
        tuned(total=100 * GIB)
    assert caught.value.reason is reason
