"""Measure modelstage beside its peers, and check every run's output.

The `load` scenarios read from a store that uses sendfile, the others from MinIO (without it, moto).
Progress goes to stderr, Markdown tables to stdout, and JSON and a chart to the results directory.
"""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from benchmarks import report, results
from benchmarks.checks import WrongOutputError
from benchmarks.lab import Lab, Sample, open_lab
from benchmarks.scenarios import SCENARIOS, Scenario
from testbed.process import ROOT, TOOLS
from testbed.relay_process import behind_link
from testbed.stores import MissingProgramError


def parse_arguments() -> argparse.Namespace:
    listing = [f"  {name:<18} {item.title}: {', '.join(item.contenders)}" for name, item in SCENARIOS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["scenarios, and their contenders:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", help="names, or their beginnings such as `load` (all)")
    parser.add_argument("--contenders", type=lambda text: text.split(","), help="comma-separated (all)")
    parser.add_argument("--runs", type=int, default=3, help="of each contender (3)")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the harness")
    parser.add_argument("--results", type=Path, help="benchmarks/results, or .tools/results with --small")
    parser.add_argument("--report", action="store_true", help="run nothing; print and draw what is saved")
    args = parser.parse_args()

    args.results = args.results or (TOOLS if args.small else ROOT / "benchmarks") / "results"
    chosen = set() if args.scenarios else set(SCENARIOS)
    for text in args.scenarios:
        matches = {name for name in SCENARIOS if name.startswith(text)}
        chosen |= matches or parser.error(f"there is no scenario {text}")
    args.plan = {}
    for name, scenario in SCENARIOS.items():
        contenders = [item for item in scenario.contenders if not args.contenders or item in args.contenders]
        if name in chosen and contenders:
            args.plan[name] = contenders
    unknown = set(args.contenders or ()).difference(*args.plan.values())
    if unknown or not args.plan or args.runs < 1:
        parser.error(f"nothing to run for {', '.join(unknown) or 'this choice'}")
    return args


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(lab: Lab, scenario: Scenario, contenders: list[str], runs: int) -> dict[str, list[Sample]]:
    link = (scenario.bytes_per_second, scenario.latency)
    if scenario.sendfile:
        reached = lab.folder_store(tls=scenario.sendfile == "https")
    else:
        reached = (
            behind_link(lab.bucket.store, *link) if any(link) else contextlib.nullcontext(lab.bucket.store)
        )
    with reached as front, lab.until_scenario_ends:
        ready = {}
        for name in contenders:
            say(f"  preparing {name}")
            try:
                ready[name] = scenario.contenders[name](lab, front)
            except MissingProgramError as error:
                say(f"  left out: {error}")
        contenders = list(ready)
        # Otherwise the first run would compete with the kernel writing out what was uploaded.
        os.sync()
        samples: dict[str, list[Sample]] = {name: [] for name in contenders}
        runs = 1 if scenario.is_count else runs * scenario.turns
        for number in range(runs):
            # Each round begins with another contender, so that none always follows the same one.
            shift = number % max(1, len(contenders))
            for name in contenders[shift:] + contenders[:shift]:
                samples[name].append(sample := ready[name]())
                say(f"  run {number + 1} of {runs}, {name}: {report.one_line(sample)}")
    return samples


def main() -> None:
    args = parse_arguments()
    # The children have sessions of their own, so they end only if this process unwinds.
    for sig in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(sig, lambda number, _: sys.exit(128 + number))
    failed = []
    if not args.report:
        with open_lab(small=args.small) as lab:
            for name, contenders in args.plan.items():
                say(f"{name}: {SCENARIOS[name].title}")
                try:
                    samples = measure(lab, SCENARIOS[name], contenders, args.runs)
                except (WrongOutputError, RuntimeError, TimeoutError) as error:
                    say(f"  FAILED: {error}")
                    failed.append(name)
                else:
                    store = "sendfile" if SCENARIOS[name].sendfile else lab.bucket.store.name
                    results.save(args.results, name, samples, small=args.small, store=store)
    saved = {name: result for name, result in results.load(args.results).items() if name not in failed}
    print(report.markdown(saved))
    if any(name.startswith("start-") for name in saved.keys() & args.plan.keys()):
        from benchmarks import chart  # Late, so that the streams need no matplotlib.

        chart.draw(saved, args.results / "phases.svg")
        say(f"Drew {args.results / 'phases.svg'}")
    if failed:
        sys.exit(f"These scenarios failed, and nothing of them was saved: {', '.join(failed)}")


if __name__ == "__main__":
    main()
