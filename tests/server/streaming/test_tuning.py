"""The window, the threads and the open files fit the container, and what the user sets wins."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelstage import ModelstageError, Reason
from modelstage.stores.location import Connection
from modelstage.streaming.tuning import CLIENTS, STOCK_CLIENTS, WINDOW, Host, tune
from modelstage.system.sizes import GIB, MIB

S3 = Connection(endpoint=None, region="us-east-1", addressing="virtual", anonymous=False)
REQUEST = "RUNAI_STREAMER_CHUNK_BYTESIZE"
SMALL = Host(cores=2, memory=20 * GIB)
GPU_NODE = Host(cores=192, processors=192, memory=1000 * GIB)


def tuned(host=SMALL, variables=None, *, ranks=1, total=15 * GIB, most=None):
    return tune(host, variables or {}, S3, ranks=ranks, total=total, most=most)


def threads(host, tuning):
    """The AWS SDK and each client start one for every other processor."""
    return (1 + tuning.clients) * (host.processors // 2) + 8 * tuning.clients + tuning.hashing_threads


def test_two_cores_get_a_small_stream_whatever_the_models_size():
    assert tuned().memory < GIB / 2
    assert tuned(total=150 * GIB) == tuned()


def test_eight_ranks_keep_enough_in_flight_for_100_gbit_from_s3():
    tuning = tuned(GPU_NODE, ranks=8, total=140 * GIB)
    seconds_per_part = 0.03 + 8 * MIB / 80e6
    assert tuning.in_flight / seconds_per_part >= 12e9
    assert tuning.window > tuning.in_flight
    connections = tuning.clients * int(tuning.variables(S3, 0.03)[S3.rate_variable]) / 0.4
    assert connections * 8 * MIB >= tuning.in_flight


def test_an_8b_model_on_one_gpu_of_a_large_node_takes_at_most_3_gib():
    embedding = 128256 * 4096 * 2  # On the host, a rank holds all of a tensor in the window.
    assert tuned(GPU_NODE).memory + embedding <= 3 * GIB


def test_a_near_store_gets_larger_requests():
    assert [int(tuned().variables(S3, latency)[REQUEST]) for latency in (0.009, 0.01)] == [16 * MIB, 8 * MIB]


@settings(derandomize=True, deadline=None)
@given(cores=st.integers(1, 256), memory=st.integers(320 * MIB, 64 * GIB), ranks=st.integers(1, 8))
def test_half_of_the_memory_is_left_to_vllm(cores, memory, ranks):
    tuning = tuned(Host(cores=cores, memory=memory), ranks=ranks)
    assert 16 * MIB <= tuning.in_flight <= tuning.window
    assert tuning.memory <= memory / 2


def test_head_starts_size_caps_the_window():
    assert tuned(most=20 * MIB).window == 20 * MIB
    assert tuned(most=0) == tuned(most=10 * GIB) == tuned()


@pytest.mark.parametrize(("free", "most"), [(10**6, 550), (2048, 550), (700, 350), (260, 260)])
def test_192_processors_get_few_threads_and_fewer_under_a_limit(free, most):
    host = dataclasses.replace(GPU_NODE, threads=free)
    assert threads(host, tuned(host)) <= most
    assert tuned(host).in_flight == tuned(GPU_NODE).in_flight


@pytest.mark.parametrize(("free", "variables"), [(150, {}), (1000, {STOCK_CLIENTS: "16"})])
def test_a_limit_on_threads_that_cannot_work_is_named(free, variables):
    with pytest.raises(ModelstageError, match=r"^bad_setting: The streamer needs \d+ threads.*pids-limit"):
        tuned(dataclasses.replace(GPU_NODE, threads=free), variables)


@pytest.mark.parametrize("cores", [32, 96])
def test_a_low_file_limit_costs_clients_and_not_requests(cores):
    free = Host(cores=cores, processors=cores, memory=100 * GIB)
    tuning = tuned(dataclasses.replace(free, files=1024), ranks=8)
    assert cores + tuning.clients * (cores + 17) + tuning.in_flight // (8 * MIB) < 1000
    assert tuning.in_flight == tuned(free, ranks=8).in_flight


@pytest.mark.parametrize(("limit", "variables"), [(48, {}), (1024, {CLIENTS: "17"})])
def test_a_file_limit_that_cannot_work_is_named(limit, variables):
    with pytest.raises(ModelstageError, match=r"^file_limit_too_low"):
        tuned(dataclasses.replace(SMALL, files=limit), variables)


def test_what_the_user_sets_wins():
    chosen = {WINDOW: str(GIB), S3.in_flight_variable: "40", STOCK_CLIENTS: "5", REQUEST: str(5 * MIB)}
    tuning = tuned(variables=chosen, most=MIB)
    assert tuning.window == GIB
    assert tuning.variables(S3, 0) == {
        CLIENTS: "5",
        S3.in_flight_variable: "40",
        S3.rate_variable: "10",
        REQUEST: str(5 * MIB),
    }
    assert tuned(variables={S3.rate_variable: "3"}).variables(S3, 0)[S3.rate_variable] == "3"
    assert tuned(variables=chosen | {CLIENTS: "7"}).clients == 7


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        (WINDOW, "-1", Reason.MEMORY_TOO_SMALL),
        (WINDOW, "4GB", Reason.BAD_SETTING),
        (CLIENTS, "0", Reason.BAD_SETTING),
    ],
)
def test_a_setting_that_cannot_work_is_refused(name, value, reason):
    with pytest.raises(ModelstageError) as caught:
        tuned(variables={name: value}, total=100 * GIB)
    assert caught.value.reason is reason
