"""The saved results as Markdown tables."""

from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.loads import READS
from benchmarks.results import FIGURES, Results
from benchmarks.scenarios import LABELS, SCENARIOS
from benchmarks.targets import TARGETS


def markdown(results: Results) -> str:
    runs = _table(
        ["Scenario", "Contender", "Runs", "Time", "Ratio", "CPU time", "Memory", "Rate", "Decoding"],
        _run_rows(results),
    )
    targets = _table(["Measure", "modelstage", "Peer", "Ratio", "Target", "Met"], _target_rows(results))
    reads = _table(["Scenario", "Contender", "Read from the store"], _read_rows(results))
    return f"Medians, with the least and the most in brackets.\n\n{runs}\n\n{reads}\n\n{targets}"


def one_line(sample: dict[str, Any]) -> str:
    figures = (figure for figure in (*FIGURES, READS) if figure in sample)
    return ", ".join(" ".join(_amount(figure, sample[figure])) for figure in figures)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _amount(figure: str, value: float) -> tuple[str, str]:
    if figure == READS:
        return f"{value:.{2 if value >= 0.1 else 4}f}", "checkpoints"
    if figure == "tokens_per_second":
        return f"{value:.1f}", "tokens/s"
    if figure in ("seconds", "cpu_seconds"):
        return f"{value:.{1 if value >= 10 else 2}f}", "s" if figure == "seconds" else "CPU s"
    return f"{value / 1e6:.{1 if value < 1e8 else 0}f}", "MB" if figure.endswith("_bytes") else "MB/s"


def _spread(entry: dict[str, Any], figure: str) -> str:
    if figure not in entry:
        return ""
    median, least, most = (_amount(figure, entry[figure][key]) for key in ("median", "min", "max"))
    return f"{' '.join(median)} ({least[0]} to {most[0]})"


def _run_rows(results: Results) -> Iterator[list[str]]:
    for result in (result for name, result in results.items() if not SCENARIOS[name].is_count):
        title = result["title"]
        if len({entry["measured_at"] for entry in result["contenders"].values()}) > 1:
            title += " (not interleaved)"
        if result["setup"]["small_models"]:
            title += " (small models)"
        for name, entry in result["contenders"].items():
            seconds, *others = (_spread(entry, figure) for figure in FIGURES)
            ratio = f"{entry['ratio']:.2f}" if "ratio" in entry else ""
            yield [title, LABELS.get(name, name), str(len(entry["runs"])), seconds, ratio, *others]
            title = ""


def _read_rows(results: Results) -> Iterator[list[str]]:
    for result in results.values():
        title = result["title"]
        for name, entry in result["contenders"].items():
            if READS in entry:
                yield [title, LABELS.get(name, name), " ".join(_amount(READS, entry[READS]["max"]))]
                title = ""


def _target_rows(results: Results) -> Iterator[list[str]]:
    entries = {
        f"{scenario}/{name}": entry
        for scenario, result in results.items()
        for name, entry in result["contenders"].items()
    }
    for target in TARGETS:
        goal = f"{'at least' if target.higher_is_better else 'at most'} {target.limit:.2f}"
        fixed = isinstance(target.peer, float)
        needed = [target.subject] if fixed else [target.subject, target.peer]
        if not all(target.figure in entries.get(name, ()) for name in needed):
            yield [target.measure, "", "", "", goal, "not run"]
            continue
        ours = entries[target.subject][target.figure]["median"]
        theirs = target.peer if fixed else entries[target.peer][target.figure]["median"]
        subject, peer = (" ".join(_amount(target.figure, value)) for value in (ours, theirs))
        if not fixed:
            name = target.peer.partition("/")[2]
            peer += f" ({LABELS.get(name, name)})"
        ratio = ours / theirs
        yield [
            target.measure,
            subject,
            peer,
            f"{ratio:.3f}",
            goal,
            "yes" if target.is_met(ratio) else "**no**",
        ]
