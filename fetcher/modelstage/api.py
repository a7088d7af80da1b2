"""Staging from Python."""

import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options
from modelstage.staged import StagedModel
from modelstage.stores.s3.uri import Location, parse_source
from modelstage.system.environment import variable
from modelstage.system.files import make_folder, volume_errors
from modelstage.system.tasks import run_blocking


def stage(src: str, dest: str | os.PathLike[str] | None = None, **options: Any) -> StagedModel:
    """Validate the model at `src` and stage it in `dest`, by default a folder of the cache directory.

    The options are the command line's, spelt with underscores. Raises ModelstageError. It may be called
    where an event loop is running, which it blocks; there, prefer `stage_async`.
    """
    return run_blocking(stage_async(src, dest, **options))


async def stage_async(src: str, dest: str | os.PathLike[str] | None = None, **options: Any) -> StagedModel:
    """`stage`, to be awaited."""
    # Late, because the S3 client takes half a second to import and every vLLM process imports this package.
    from modelstage.staging.resolve import StageRequest
    from modelstage.staging.stage import stage_model
    from modelstage.status.progress import Progress
    from modelstage.stores.s3.settings import resolve_connection

    settings, source = Options.read(options), parse_source(src)
    connection = resolve_connection(settings)
    folder = default_destination(source, connection.endpoint, settings) if dest is None else dest
    request = StageRequest.of(source, settings)
    return await stage_model(request, Path(os.path.abspath(folder)), connection, settings.timeout, Progress())


def default_destination(source: Location, endpoint: str | None, options: Options, variant: str = "") -> Path:
    """The same path on every start and node, since vLLM keys its compile cache by it."""
    choices = options.include, options.exclude, options.weights, options.ignore_index, variant
    digest = hashlib.sha256(repr((str(source), endpoint, choices)).encode()).hexdigest()
    name = re.sub(r"[^A-Za-z0-9._-]", "_", source.name)[:80]
    return cache_directory(options) / "models" / f"{name}-{digest[:12]}"


def cache_directory(options: Options) -> Path:
    if options.cache_dir:
        return options.cache_dir
    folder = Path(variable("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "modelstage"
    try:
        if folder.is_absolute():
            make_folder(folder)
            if os.access(folder, os.W_OK):
                return folder
    except OSError:
        pass  # No home, or a read-only one, as under OpenShift's arbitrary UIDs.
    with volume_errors(Path("/tmp")):
        folder = Path(tempfile.gettempdir()) / f"modelstage-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise ModelstageError(
            Reason.VOLUME_UNWRITABLE,
            f"{folder} belongs to another user.",
            "Choose a folder with --cache-dir.",
        )
    return folder
