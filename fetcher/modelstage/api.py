"""Staging from Python."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options, StageOptions, StrPath
from modelstage.staged import StagedModel
from modelstage.stores.sources import is_uri, parse_source
from modelstage.system.tasks import run_blocking


def stage(src: StrPath, dest: StrPath | None = None, **options: Unpack[StageOptions]) -> StagedModel:
    """Validate the model at `src`, an s3:// URI or a folder, and stage it in `dest` or the cache directory.

    The options are the command line's, spelt with underscores. Raises ModelstageError. It may be called
    where an event loop is running, which it blocks; there, prefer `stage_async`.
    """
    return run_blocking(stage_async(src, dest, **options))


async def stage_async(
    src: StrPath, dest: StrPath | None = None, **options: Unpack[StageOptions]
) -> StagedModel:
    """`stage`, to be awaited."""
    # Late, because every vLLM process imports this package.
    from modelstage.staging.destination import default_destination
    from modelstage.staging.request import StageRequest
    from modelstage.staging.stage import stage_model
    from modelstage.status.progress import Progress

    settings = read_keywords(options, StageOptions.__optional_keys__)
    if dest is not None and is_uri(dest):
        raise ModelstageError(
            Reason.BAD_SETTING, "The destination is a URI.", "Give the path of a directory."
        )
    request = StageRequest.for_model(parse_source(src), settings)
    folder = default_destination(request, settings) if dest is None else Path(os.path.abspath(dest))
    return await stage_model(request, folder, Progress())


def read_keywords(given: Mapping[str, Any], used: Iterable[str]) -> Options:
    """The options of a Python function, with a warning for those that it does not use."""
    from modelstage.status.logs import log

    options = Options.read(given)
    if ignored := sorted(name for name in given.keys() - set(used) if given[name] is not None):
        log.warning(
            "options_ignored",
            options=ignored,
            message=f"This function has no use for {', '.join(ignored)}. The modelstage command has.",
        )
    return options
