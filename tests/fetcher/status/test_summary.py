"""From the records of a pod's processes to /status and /metrics."""

import re

import pytest

from modelstage import ModelstageError, Reason
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.records import Failure, HeadStart, Load, Record, read_records, record_path
from modelstage.status.summary import summarise
from testbed.process import ROOT
from tests.support.pod import samples


def rank(number, loaded, ended=None):
    load = Load(str(number), 2, expected_bytes=1000, loaded_bytes=loaded, seconds=4, active=ended is None)
    return Record(phases={"loading": 30 + number} | ({"warming": ended} if ended else {}), load=load)


def pod(**more):
    fetcher = Record(
        phases={"starting": 0, "listing": 1, "staged": 3}, staged=True, models={"s3://b/m": "old"}
    )
    server = Record(phases={"starting": 9, "booting": 10}, models={"s3://b/m": "new"})
    return {"server": server, "fetcher": fetcher, **more}


def exposition(records):
    return StatusCollector(lambda: records).exposition().decode()


def test_loading_lasts_until_the_last_rank_has_finished():
    assert summarise(pod(a=rank(0, 1000, ended=40))).phase == "loading"
    status = summarise(pod(a=rank(0, 1000, ended=40), b=rank(1, 200)))
    assert (status.phase, status.progress, status.eta_seconds) == ("loading", 0.6, 16)
    status = summarise(
        pod(a=rank(0, 1000, ended=40), b=rank(1, 1000, ended=45), api=Record(phases={"serving": 50}))
    )
    assert status.phase == "serving"
    assert status.phase_seconds == {
        "starting": 1,
        "listing": 2,
        "staged": 7,
        "booting": 20,
        "loading": 15,
        "warming": 5,
    }


def test_a_restart_is_timed_from_when_the_server_began_again():
    server = Record(phases={"starting": 615, "checking": 616, "booting": 620}, restarted=615)
    status = summarise(pod(server=server, api=Record(phases={"serving": 648})))
    assert status.phase_seconds == {"starting": 1, "checking": 4, "booting": 28}


def test_staging_a_companion_does_not_turn_the_phase_back():
    progress = Progress()
    for phase in ("starting", "checking", "listing", "staging"):
        progress.enter(phase)
    assert list(summarise(progress.all_records()).phase_seconds) == ["starting", "checking"]


def test_a_start_that_was_stopped_takes_no_more_time_and_has_no_estimate():
    status = summarise(pod(a=rank(0, 100), server=Record(phases={"booting": 10, "stopped": 34})))
    assert (status.phase, status.phase_seconds["loading"], status.eta_seconds) == ("stopped", 4, None)


def test_progress_moves_with_head_start_and_the_estimate_leaves_out_the_wait_for_vllm():
    head = Record(head_start=HeadStart(1000, began=5, latest=7, received_bytes=200))
    status = summarise(pod(head=head))
    assert (status.phase, status.progress, status.eta_seconds) == ("booting", pytest.approx(0.19), 8)

    # The two ranks share one read, and have received 400 more in 4 s. None has been delivered.
    ranks = {"a": rank(0, 0), "b": rank(1, 0)}
    for record in ranks.values():
        record.load.received_bytes, record.load.pod_bytes = 200, 1000
    status = summarise(pod(head=head, **ranks))
    assert (status.progress, status.eta_seconds) == (pytest.approx(0.57), 4)


@pytest.mark.parametrize(
    ("shared", "progress", "eta"),
    [((1000, 1000), 0.475, 4), ((1000, 2000), 0.2375, 12)],
    ids=["one read", "two stages, of which the first has not heard"],
)
def test_what_ranks_read_together_counts_once(shared, progress, eta):
    ranks = {"a": rank(0, 0), "b": rank(1, 0)}
    for record, size in zip(ranks.values(), shared, strict=True):
        record.load.received_bytes, record.load.pod_bytes = 250, size
    status = summarise(pod(**ranks))
    assert (status.progress, status.eta_seconds) == (pytest.approx(progress, abs=1e-4), eta)


def test_what_the_node_had_counts_as_progress_but_not_as_speed():
    head = HeadStart(1000, began=5, latest=7, held_bytes=700, received_bytes=100)
    status = summarise(pod(head=Record(head_start=head)))
    assert (status.progress, status.eta_seconds) == (pytest.approx(0.76), 4)


def test_neither_bytes_that_came_twice_nor_the_first_rank_complete_a_load():
    ranks = {"a": rank(0, 500), "b": rank(1, 500)}
    ranks["a"].load.received_bytes, ranks["a"].load.pod_bytes = 3000, 1000
    status = summarise(pod(**ranks))
    assert (status.progress, status.eta_seconds) == (pytest.approx(0.975), 4)
    assert summarise(pod(a=rank(0, 1000, ended=40))).progress == 0.5


def test_a_restart_does_not_hide_a_fetcher_that_still_waits():
    fetcher = Record(phases={"starting": 0, "listing": 1})
    server = Record(phases={"starting": 130}, restarted=130)
    assert summarise({"fetcher": fetcher, "server": server}).phase == "listing"


def test_the_base_model_is_the_servers_and_never_an_adapter():
    adapters = Record(models={"s3://b/adapters/sql": "a"})
    server = Record(models={"s3://b/m": "new", "s3://b/draft": "d"}, served_name="llama")
    named = {"name": "llama", "source": "s3://b/m", "revision": "new"}
    assert summarise({"adapters": adapters, "server": server}).base_model == named
    assert summarise({"fetcher": pod()["fetcher"]}).base_model == named | {"name": "m", "revision": "old"}
    assert summarise({"rank-0": Record(models={"s3://b/llama/v2": "r"})}).base_model["name"] == "llama"


def test_the_series_show_each_rank_and_the_revision_that_the_server_has():
    series = samples(exposition(pod(a=rank(0, 1000, ended=40), b=rank(1, 200))))
    assert [series[f"load_throughput_bytes_per_second/{n}"] for n in (0, 1)] == [250, 50]
    assert (series["load_bytes_total/1"], series["load_expected_bytes/1"]) == (200, 1000)
    assert [name for name in series if name.startswith("model_info")] == ["model_info/new/s3://b/m"]
    assert [name for name, value in series.items() if name.startswith("phase/") and value] == [
        "phase/loading"
    ]
    assert all(series[f"errors_total/{reason.slug}"] == 0 for reason in Reason)


def test_a_boot_step_lasts_from_its_first_process_until_the_next_step_or_the_load():
    status = summarise(
        {
            "boot-1": Record(boot_steps={"import": 10, "wait": 15, "plugins": 15.5, "configure": 16}),
            "boot-2": Record(boot_steps={"engine": 18}, boot_method="fork"),
            "boot-3": Record(boot_steps={"workers": 19.5}, boot_method="spawn"),
            "boot-4": Record(boot_steps={"workers": 19}, boot_method="spawn"),
            "rank-0": Record(boot_steps={"model": 25}, phases={"loading": 27}),
        }
    )
    seconds = {
        "import": 5,
        "wait": 0.5,
        "plugins": 0.5,
        "configure": 2,
        "engine": 1,
        "workers": 6,
        "model": 2,
    }
    assert (status.boot.method, status.boot.step_seconds) == ("mixed", seconds)


def test_the_first_final_failure_is_the_one_shown():
    def failed(reason, at, final):
        return Record(failure=Failure(reason, "It broke.", "Mend it.", at, final))

    records = pod(
        a=failed("vllm_failed", 21, True),
        b=failed("source_changed", 20, True),
        c=failed("dns_failed", 22, False),
    )
    status = summarise(records)
    assert (status.phase, status.last_error) == (
        "failed",
        {"reason": "source_changed", "message": "It broke. Mend it."},
    )


def test_a_hostile_key_stays_one_label():
    source = 's3://b/"} 1\nmodelstage_staged 7\\'
    series = samples(exposition({"fetcher": Record(models={source: "r"})}))
    assert (series[f"model_info/r/{source}"], series["staged"]) == (1, 0)


@pytest.mark.parametrize("junk", [b"", b"{", b'{"phases": 3}', b"[" * 100_000])
def test_a_damaged_record_is_passed_over(junk, tmp_path):
    record_path(tmp_path, "rank-0").write_bytes(junk)
    progress = Progress(tmp_path, "fetcher")
    progress.enter("listing")
    progress.close()
    assert list(read_records(tmp_path)) == ["fetcher"]


def test_an_unwritable_state_directory_still_counts(tmp_path):
    (tmp_path / "file").touch()
    progress = Progress(tmp_path / "file" / "state", "fetcher")
    progress.failed(ModelstageError(Reason.VOLUME_FULL, "Full.", "Grow it."))
    progress.close()
    assert summarise(progress.all_records()).errors == {"volume_full": 1}


def test_the_docs_list_every_series():
    exposed = set(re.findall(r"# TYPE (\w+)", exposition(pod())))
    assert (
        set(re.findall(r"^\| `(modelstage_\w+)", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE))
        == exposed
    )
