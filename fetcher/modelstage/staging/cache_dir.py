"""Where a model is staged when nobody names a directory."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.options import Options
from modelstage.staging.request import StageRequest
from modelstage.system.environment import variable
from modelstage.system.files import PRIVATE_FOLDER, is_writable, make_folder, make_private_folder


def default_destination(request: StageRequest, options: Options, companion: str = "") -> Path:
    """The same path on every start, node and release, since vLLM keys its compile cache by it."""
    main = Options() if companion else options  # The choice of files is the main model's alone.
    choices = main.include, main.exclude, main.weights, main.ignore_index, companion
    digest = hashlib.sha256(repr((str(request.source), request.endpoint, choices)).encode()).hexdigest()
    name = re.sub(r"[^A-Za-z0-9._-]", "_", request.source.name)[:80]
    models = cache_directory(options) / "models"
    if not (request.source.path and models.is_relative_to(request.source.path)):  # Staging refuses that.
        with volume_errors(models):
            make_private_folder(models)  # Adapters and some other weights are staged whole.
    return models / f"{name}-{digest[:12]}"


def cache_directory(options: Options) -> Path:
    if options.cache_dir:
        return options.cache_dir
    folder = Path(variable("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "modelstage"
    try:
        if folder.is_absolute():
            make_folder(folder, PRIVATE_FOLDER)
            if is_writable(folder):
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
