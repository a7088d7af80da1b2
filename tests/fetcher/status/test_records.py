"""Whatever lies in the state directory, those who read it carry on."""

import dataclasses
import json
import os

import pytest

from modelstage import ModelstageError, Reason
from modelstage.status.metrics import StatusCollector
from modelstage.status.progress import Progress
from modelstage.status.records import read_records, record_path
from modelstage.status.summary import summarise
from modelstage.system.tasks import in_background

LOAD = {"rank": "0", "local_ranks": 1, "expected_bytes": 10, "loaded_bytes": 5, "seconds": 1, "active": True}
FAILURE = {"reason": "dns_failed", "problem": "No.", "remedy": "Mend.", "at": 1, "final": True}
COUNTS = ("local_ranks", "expected_bytes", "loaded_bytes", "head_start_bytes", "seconds")


def records_with(number):
    yield from ({name: number} for name in ("updated", "fetch_bytes", "head_start_bytes", "boot_fallbacks"))
    yield from ({name: {"loading": number}} for name in ("phases", "boot_steps", "retries", "errors"))
    yield from ({"load": LOAD | {name: number}} for name in COUNTS)
    yield {"load": LOAD | {"neighbour_bytes": number}}
    yield {"failure": FAILURE | {"at": number}}


def read(record, folder):
    record_path(folder, "rank-0").write_text(json.dumps(record))
    return read_records(folder)


@pytest.mark.parametrize("number", [-1, 2**63, 10**400, 1e308, float("nan")], ids=lambda n: str(n)[:8])
def test_a_record_with_an_absurd_number_anywhere_is_passed_over(number, tmp_path):
    assert all(read(record, tmp_path) for record in records_with(3))
    assert [record for record in records_with(number) if read(record, tmp_path)] == []


@pytest.mark.parametrize(
    "record",
    [
        {"warm_cache": "hit\n"},
        {"boot_method": "\x1b[2J"},
        {"errors": {"x" * 1000: 1}},
        {"models": {"x" * 100_000: "r"}},
        {"models": {"\ud800": "r"}},
        {"load": LOAD | {"rank": "0" * 1000}},
        {"failure": FAILURE | {"problem": "x" * 100_000}},
    ],
)
def test_a_record_with_an_absurd_string_is_passed_over(record, tmp_path):
    assert read(record, tmp_path) == {}


@pytest.mark.parametrize(
    "odd", [{"seconds": 5e-324}, {"loaded_bytes": 2**60}, {"head_start_bytes": 2**60}, {"expected_bytes": 0}]
)
def test_numbers_that_do_not_fit_together_still_give_a_sound_status(odd, tmp_path):
    records = read({"phases": {"loading": 1}, "load": LOAD | odd}, tmp_path)
    status = summarise(records)
    json.dumps(dataclasses.asdict(status), allow_nan=False)
    assert 0 <= status.progress <= 1  # The progress bar is drawn this long.
    assert (status.eta_seconds or 0) >= 0
    assert b'rank="0"' in StatusCollector(lambda: records).exposition()


def test_what_is_not_a_file_is_passed_over(tmp_path):
    os.mkfifo(record_path(tmp_path, "pipe"))
    record_path(tmp_path, "folder").mkdir()
    record_path(tmp_path, "device").symlink_to("/dev/zero")
    record_path(tmp_path, "loop").symlink_to(record_path(tmp_path, "loop"))
    assert list(in_background(lambda: read({}, tmp_path)).result(10)) == ["rank-0"]


def test_nothing_that_is_inherited_spoils_our_own_record(tmp_path):
    ours = Progress(tmp_path, "server", background=False)
    for number in range(3):
        junk = {f"{number}-{key:060}": 1 for key in range(10_000)}
        earlier = {"fetch_bytes": 2**60, "errors": {"dns_failed": 2**60, "volume_full": 1} | junk}
        ours.inherit(read(earlier, tmp_path)["rank-0"])
    ours.fetched(1)
    ours.failed(ModelstageError(Reason.DNS_FAILED, "No.", "Mend."))
    record = read_records(tmp_path)["server"]
    assert (record.fetch_bytes, record.errors) == (1, {"dns_failed": 1, "volume_full": 3})
