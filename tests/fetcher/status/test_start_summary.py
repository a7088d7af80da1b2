"""The end of a start, as an event and in a terminal."""

import sys

from modelstage.status.monitor import report_start
from modelstage.status.summary import summarise
from tests.fetcher.outcomes import logged
from tests.support.terminal import seen

REPORT = """
import dataclasses
from modelstage.status.records import Load, Record, Verified
from modelstage.status.monitor import report_start
from modelstage.status.summary import summarise
GIB, digest = 1 << 30, "sha256:0f"
models = {"s3://b/tokenizer": "aa", "s3://b/llama": "bb"}
records = {"server": Record(models=models, verified_files={s: Verified(r) for s, r in models.items()})}
for rank, seconds in (("0", 10), ("1", 20)):
    records[rank] = Record(
        load=Load(rank, 2, 10 * GIB, 10 * GIB, head_start_bytes=GIB, seconds=seconds),
        verified_weights={"s3://b/llama": Verified("bb", digest, None, {"blake3": 10 * GIB})},
    )
status = dataclasses.replace(summarise(records), phase_seconds={"listing": 0.1, "booting": 50, "loading": 20})
report_start(status, name="chat", url="http://localhost:8000")
"""


def test_a_terminal_gets_the_summary_of_the_model_with_the_weights():
    assert seen("-c", REPORT, program=sys.executable).lines == [
        "",
        "Serving chat",
        "  Source   s3://b/llama",
        "  Digest   sha256:0f",
        "  URL      http://localhost:8000",
        "  Time     1 min 10 s (booting 50 s, loading 20 s)",
        "  Weights  10.0 GiB to each of 2 ranks in 20 s, 512.0 MiB/s "
        "(90% from the store, 10% from head start)",
        "",
    ]


def test_the_event_has_the_same_facts(caplog):
    exec(REPORT, {})
    (event,) = logged(caplog, "serving")
    assert (event["model"], event["digest"], event["url"]) == ("chat", "sha256:0f", "http://localhost:8000")
    assert (event["seconds"], event["bytes_per_second"]) == (70.1, 1 << 29)
    assert (event["phase_seconds"]["booting"], event["boot"]["fallbacks"]) == (50, 0)


def test_a_start_that_loaded_nothing_has_no_rate(caplog):
    report_start(summarise({}), name="chat", url=None)
    assert logged(caplog, "serving")[0]["bytes_per_second"] is None
