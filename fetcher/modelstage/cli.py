"""The command line. Commands import what they need late, so that each starts quickly."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from modelstage import __version__
from modelstage.commands.lifecycle import log_settings
from modelstage.errors import ModelstageError, Reason, as_failure
from modelstage.options import OPTION_NAMES, Options, flag_of, variable_of
from modelstage.status.logs import is_terminal, log_to_stderr, report_failure, screen
from modelstage.system.environment import variable
from modelstage.system.redaction import remember_secrets
from modelstage.system.resources import raise_file_limit
from modelstage.system.sizes import parse_size

_CHECK_TIMEOUT = "10"  # Somebody is waiting for the answer.
_NO_STAGING = "Has no effect here, since nothing is staged."
# Where the text in Options would be untrue of one command.
_OWN_HELP = {
    ("check", "timeout"): f"Give up after this long without progress ({_CHECK_TIMEOUT}).",
    ("serve", "listen"): "Serve /healthz, /readyz, /status and /metrics. The API has vLLM's --port.",
    ("push", "max_staged_size"): _NO_STAGING,
    ("seal", "max_staged_size"): _NO_STAGING,
}
_VLLM_HELP = """\b
vLLM's flags, such as --port and --max-model-len, follow MODEL. To see them:
  modelstage serve --help=all          all of them
  modelstage serve --help=ModelConfig  one group
  modelstage serve --help=lora         those with this word in their name"""


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add this command's share of Options. Their values are parsed there, as the variables are."""
    for option in reversed(dataclasses.fields(Options)):
        if command.__name__ in option.metadata["commands"]:
            flag, text = flag_of(option.name), option.metadata["help"]
            text = _OWN_HELP.get((command.__name__, option.name), text)
            if isinstance(option.default, bool):
                flag += f"/--no-{flag[2:]}" if option.default else ""
                command = click.option(flag, is_flag=True, default=None, help=text)(command)
            else:
                kind = {"metavar": option.metadata["metavar"], "multiple": option.default == ()}
                command = click.option(flag, callback=_given, help=text, **kind)(command)
    return command


def _given(_context: click.Context, _option: click.Parameter, value: object) -> object:
    """click gives () for a repeatable option that is absent, but an empty value means something else."""
    return None if value == () else value


@click.group(context_settings={"max_content_width": 110})
@click.version_option(__version__)
def commands() -> None:
    """Start vLLM from S3 or a folder. Each option --some-name is also the variable MODELSTAGE_SOME_NAME."""


@commands.command()
@click.argument("pairs", nargs=-1, metavar="SRC DEST [SRC DEST]...")
@_with_options
def fetch(pairs: tuple[str, ...], **given: Any) -> None:
    """Validate models and stage all but their weights."""
    options = _read(given, arguments=pairs)
    if options.sidecar:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from modelstage.commands.fetch import fetch

    fetch(pairs, options)


@commands.command()
@click.argument("sources", nargs=-1, metavar="SRC...")
@_with_options
def prefetch(sources: tuple[str, ...], **given: Any) -> None:
    """Fill the node cache with models, ahead of their start."""
    options = _read(given, arguments=sources)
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

    if given["timeout"] is None and not variable(variable_of("timeout")):
        given["timeout"] = _CHECK_TIMEOUT
    with contextlib.suppress(ModelstageError):  # The report has it, as its first step.
        log_settings("check", Options.read(given), version=__version__, arguments=[src])
    report = asyncio.run(check(src, given))
    print(report.as_json() if as_json else report.as_text())
    sys.exit(report.error.reason.exit_code if report.error else 0)


class _ServeCommand(click.Command):
    """Leaves --help=TOPIC to vLLM."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if asked := next((argument for argument in args if argument.startswith("--help=")), None):
            _show_vllm_help(asked)
        return super().parse_args(ctx, ["--help"] if args == ["-h"] else args)


def _show_vllm_help(flag: str) -> NoReturn:
    from modelstage_vllm import compat

    compat.require("vllm")
    # Its parser needs a device type, and the CUDA build finds none without a GPU.
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}
    os.execve(
        sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", flag], environment
    )


@commands.command(cls=_ServeCommand, context_settings={"ignore_unknown_options": True}, epilog=_VLLM_HELP)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="MODEL [VLLM FLAGS]...")
@_with_options
def serve(arguments: tuple[str, ...], **given: Any) -> None:
    """Run vLLM's OpenAI server on an s3:// URI, a folder or a staged directory. Other flags go to vLLM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _note_termination_log(given)
    from modelstage_vllm.engine.flags import Flags
    from modelstage_vllm.serve.command import serve

    model = [argument for argument in arguments[:1] if not argument.startswith("-")]
    flags = Flags(list(arguments[len(model) :]))
    remember_secrets(*flags.values("api-key") or (), flags.value("hf-token"))
    screen.draws = False  # vLLM's processes write to the terminal too, and would tear a bar.
    options = _read(given, arguments=model, vllm=flags.settings())
    if is_terminal():  # Our lines would tear theirs. vLLM sets tqdm's `disable` itself, but not its delay.
        os.environ.setdefault("TQDM_DELAY", "inf")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    serve(list(arguments), options)


@commands.command()
@click.argument("src")
@click.option(
    "--device", default="cpu", envvar="MODELSTAGE_DEVICE", help="Where tensors go: cpu or cuda:N (cpu)."
)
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
    options = _read(given, arguments=[src], device=device, sample=sample)
    from modelstage_vllm.bench import bench

    asyncio.run(bench(src, options, device=device, sample=sample))


@commands.command()
@click.argument("src")
@click.argument("dest")
@_with_options
def push(src: str, dest: str, **given: Any) -> None:
    """Publish a folder or hf://ORG/NAME[@REVISION] to a bucket, with its digests."""
    options = _read_only_own(given, src, dest)
    from modelstage.commands.publish import push

    push(src, dest, options, [name for name, value in given.items() if value])


@commands.command()
@click.argument("src")
@_with_options
def seal(src: str, **given: Any) -> None:
    """Add digests to a model that is already in a bucket or a folder."""
    options = _read_only_own(given, src)
    from modelstage.commands.publish import seal

    seal(src, options, [name for name, value in given.items() if value])


def _read_only_own(given: dict[str, Any], *arguments: str) -> Options:
    """The same shell may hold a server's variables, such as the digest of an earlier model."""
    for name in OPTION_NAMES - given.keys():
        os.environ.pop(variable_of(name), None)
    return _read(given, arguments=arguments)


def _read(given: dict[str, Any], **more: Any) -> Options:
    _note_termination_log(given)
    options = Options.read(given)
    log_settings(str(click.get_current_context().info_name), options, version=__version__, **more)
    return options


def _note_termination_log(given: dict[str, Any]) -> None:
    """Before the rest is read, so that a mistake in any other option is reported there too."""
    path = given.get("termination_log") or variable(variable_of("termination_log"))
    click.get_current_context().obj["termination_log"] = Path(path) if path else None


def main() -> None:
    log_to_stderr()
    screen.claim()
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
        where = f"`{error.ctx.command_path} --help`" if error.ctx and is_terminal() else "--help"
        failure = ModelstageError(Reason.BAD_SETTING, error.format_message(), f"See {where}.")
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        failure = as_failure(error)
    finally:
        screen.draw("")
    sys.exit(report_failure(failure, shared["termination_log"]))
