"""The command line. Commands import what they need late, so that each starts quickly."""

import asyncio
import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from modelstage import __version__
from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.options import OPTION_NAMES, Options, flag_of, variable_of
from modelstage.status.logs import report_failure
from modelstage.system.descriptors import raise_file_limit
from modelstage.system.environment import variable
from modelstage.system.sizes import parse_size

_CHECK_TIMEOUT = "10"  # Somebody is waiting for the answer.


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add this command's share of Options. Their values are parsed there, as the variables are."""
    for option in reversed(dataclasses.fields(Options)):
        if command.__name__ in option.metadata["commands"]:
            flag, text = flag_of(option.name), option.metadata["help"]
            if option.default is False:
                command = click.option(flag, is_flag=True, default=None, help=text)(command)
            else:
                metavar, many = option.metadata["metavar"], option.default == ()
                command = click.option(flag, metavar=metavar, multiple=many, help=text)(command)
    return command


@click.group(context_settings={"max_content_width": 110})
@click.version_option(__version__)
def commands() -> None:
    """Start vLLM from S3 or a folder. Each option --some-name is also the variable MODELSTAGE_SOME_NAME."""


@commands.command()
@click.argument("pairs", nargs=-1, metavar="SRC DEST [SRC DEST]...")
@_with_options
def fetch(pairs: tuple[str, ...], **given: Any) -> None:
    """Validate models and stage all but their weights."""
    options = _read(given)
    if options.sidecar:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from modelstage.commands.fetch import fetch

    fetch(pairs, options)


@commands.command()
@click.argument("sources", nargs=-1, metavar="SRC...")
@_with_options
def prefetch(sources: tuple[str, ...], **given: Any) -> None:
    """Fill the node cache with models, ahead of their start."""
    options = _read(given)
    if options.sidecar:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from modelstage.commands.prefetch import prefetch

    prefetch(sources, options)


@commands.command()
@click.argument("src")
@click.option("--json", "as_json", is_flag=True, envvar="MODELSTAGE_JSON", help="Print the report as JSON.")
@_with_options
def check(src: str, as_json: bool, **given: Any) -> None:
    """Check the connection and the model, and write nothing."""
    from modelstage.commands.check import check
    from modelstage_vllm.bench.measure import streamer_read

    given["timeout"] = given["timeout"] or variable(variable_of("timeout")) or _CHECK_TIMEOUT
    report = asyncio.run(check(src, given, streamer_read))
    print(report.as_json() if as_json else report.as_text())
    sys.exit(report.error.reason.exit_code if report.error else 0)


@commands.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="MODEL [VLLM FLAGS]...")
@_with_options
def serve(arguments: tuple[str, ...], **given: Any) -> None:
    """Run vLLM's OpenAI server on an s3:// URI, a folder or a staged directory. Other flags go to vLLM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    options = _read(given)
    from modelstage_vllm.serve.command import serve

    serve(list(arguments), options)


@commands.command()
@click.argument("src")
@click.option("--device", default="cpu", envvar="MODELSTAGE_DEVICE", help="Where tensors go: cpu or cuda:N.")
@click.option(
    "--sample",
    default="4Gi",
    type=parse_size,
    metavar="SIZE",
    envvar="MODELSTAGE_SAMPLE",
    help="How much of the model each trial reads (4Gi).",
)
@_with_options
def bench(src: str, device: str, sample: int, **given: Any) -> None:
    """Measure streaming from this store, and recommend settings."""
    options = _read(given)
    from modelstage_vllm.bench.command import bench

    asyncio.run(bench(src, options, device=device, sample=sample))


@commands.command()
@click.argument("src")
@click.argument("dest")
@_with_options
def push(src: str, dest: str, **given: Any) -> None:
    """Publish a folder or hf://ORG/NAME[@REVISION] to a bucket, with its digests."""
    options = _read_only_own(given)
    from modelstage.commands.push import push

    push(src, dest, options, [name for name, value in given.items() if value])


@commands.command()
@click.argument("src")
@_with_options
def seal(src: str, **given: Any) -> None:
    """Add digests to a model that is already in a bucket or a folder."""
    options = _read_only_own(given)
    from modelstage.commands.seal import seal

    seal(src, options, [name for name, value in given.items() if value])


def _read_only_own(given: dict[str, Any]) -> Options:
    """The same shell may hold a server's variables, such as the digest of an earlier model."""
    for name in OPTION_NAMES - given.keys():
        os.environ.pop(variable_of(name), None)
    return _read(given)


def _read(given: dict[str, Any]) -> Options:
    # Kept apart first, so that a mistake in any other option is reported there too.
    path = given.get("termination_log") or variable(variable_of("termination_log"))
    click.get_current_context().obj["termination_log"] = Path(path) if path else None
    return Options.read(given)


def main() -> None:
    shared: dict[str, Path | None] = {"termination_log": None}
    # The kernel ignores a signal that has no handler when it is sent to a container's first process.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    raise_file_limit()
    try:
        sys.exit(commands.main(prog_name="modelstage", standalone_mode=False, obj=shared))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        failure = ModelstageError(Reason.BAD_SETTING, error.format_message(), "See --help.")
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        failure = as_failure(error)
    sys.exit(report_failure(failure, shared["termination_log"]))
