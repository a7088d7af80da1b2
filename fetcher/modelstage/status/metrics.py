"""The status as Prometheus series. docs/metrics.md lists them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from modelstage.errors import Reason
from modelstage.status.records import FAILED, PHASES, START_PHASES, Records
from modelstage.status.summary import BOOT_METHODS, BOOT_STEPS, Status, summarise

WARM_CACHE_RESULTS = ("hit", "miss", "broken")
ADAPTER_RESULTS = ("loaded", "unknown", "refused", "failed")


class StatusCollector(Collector):
    """Reads the records afresh for each scrape."""

    def __init__(self, records: Callable[[], Records]) -> None:
        self._records = records

    def describe(self) -> Iterator[Metric]:
        return _series(summarise({}))

    def collect(self) -> Iterator[Metric]:
        # With the plugin installed but another load format in use, there is nothing to tell.
        if records := self._records():
            yield from _series(summarise(records))

    def exposition(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)


def _series(status: Status) -> Iterator[Metric]:
    models = {(model["source"], model["revision"]): 1 for model in status.models}
    yield _family("model_info", "What is staged.", "source revision", models)
    served = {(base["name"], base["source"], base["revision"]): 1} if (base := status.base_model) else {}
    yield _family("base_model_info", "The model that is served.", "name source revision", served)
    proved = {(m.source, m.revision, m.digest or "", m.signer or "", m.check): 1 for m in status.integrity}
    labels = "source revision digest signer check"
    yield _family("integrity_info", "What has been proved, and how.", labels, proved)
    for state in ("verified", "unverified"):
        parts = {"weights": f"{state}_bytes", "files": f"{state}_file_bytes"}
        sizes = {(m.source, part): getattr(m, parts[part]) for m in status.integrity for part in parts}
        yield _family(f"{state}_bytes", f"Bytes that are {state}.", "source part", sizes)
    yield _single("staged", "1 once the manifest is published.", status.staged)
    current = {phase: phase == status.phase for phase in (*PHASES, FAILED)}
    yield _family("phase", "1 for the phase that the start is in.", "phase", current)
    seconds = {phase: status.phase_seconds.get(phase, 0) for phase in START_PHASES}
    yield _family("phase_duration_seconds", "Time spent in each phase.", "phase", seconds)
    boot = status.boot
    methods = {method: method == boot.method for method in BOOT_METHODS}
    yield _family("boot_method", "1 for how vLLM's engine and workers were started.", "method", methods)
    steps = {step: boot.step_seconds.get(step, 0) for step in BOOT_STEPS}
    yield _family("boot_step_duration_seconds", "Time spent in each step of vLLM's boot.", "step", steps)
    yield _single("boot_fallbacks_total", "Fast boots that failed and were tried again.", boot.fallbacks)
    yield _single("fetch_bytes_total", "Bytes read by staging and head start.", status.fetch_bytes)
    yield _single("head_start_bytes", "Bytes that head start holds in memory.", status.head_start_bytes)
    yield _single("load_progress_ratio", "How far the weights have come.", status.progress)
    for name, field, text in (
        ("load_bytes_total", "loaded_bytes", "Weight bytes delivered to vLLM."),
        ("load_expected_bytes", "expected_bytes", "Weight bytes due."),
        ("load_head_start_bytes_total", "head_start_bytes", "Delivered bytes that came from head start."),
        ("load_duration_seconds", "seconds", "Time spent loading weights."),
        ("load_throughput_bytes_per_second", "bytes_per_second", "Delivered bytes over that time."),
    ):
        yield _family(name, text, "rank", {rank: getattr(load, field) for rank, load in status.ranks.items()})
    ranks = status.ranks.items()
    origins = {(rank, origin): size for rank, load in ranks for origin, size in load.bytes_by_origin.items()}
    text = "Delivered bytes, by where they came from."
    yield _family("load_origin_bytes_total", text, "rank origin", origins)
    text = "1 if this start went on from the node cache while the store was unreachable."
    yield _single("started_in_outage", text, status.outage)
    results = {result: result == status.warm_cache for result in WARM_CACHE_RESULTS}
    yield _family("warm_cache", "1 for how the warm cache lookup ended.", "result", results)
    lookups = {result: status.adapter_lookups.get(result, 0) for result in ADAPTER_RESULTS}
    yield _family("adapter_lookups_total", "Names that were looked up under --adapters.", "result", lookups)
    for name, counts, text in (
        ("retries_total", status.retries, "Faults that were retried."),
        ("errors_total", status.errors, "Faults that ended a process."),
    ):
        yield _family(name, text, "reason", {reason.slug: counts.get(reason.slug, 0) for reason in Reason})


def _family(name: str, text: str, labels: str, values: Mapping[Any, float]) -> Metric:
    """`labels` are separated by spaces. Each key is the value of the one label, or a tuple of all of them."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"modelstage_{name}", text, labels=labels.split())
    for key, value in values.items():
        family.add_metric([key] if isinstance(key, str) else key, float(value))
    return family


def _single(name: str, text: str, value: float) -> Metric:
    return _family(name, text, "", {(): value})
