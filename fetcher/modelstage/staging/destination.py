"""The directory that a model is staged in. At any instant, it has no manifest or a whole revision.

The directory is often a mount point, so it cannot be swapped. New files wait in a scratch folder, and
a journal of the paths that are ours tells the next run what a killed one may have left.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from modelstage.errors import ModelstageError, Reason, volume_errors
from modelstage.model.paths import JOURNAL, MANIFEST_NAME, WORK_FOLDER, is_ours, is_safe
from modelstage.options import Options
from modelstage.proof import refuse_misleading_files
from modelstage.staged import Manifest, StagedModel, is_intact, read_manifest
from modelstage.staging.request import StageRequest
from modelstage.status.logs import log
from modelstage.system import files
from modelstage.system.environment import variable
from modelstage.system.sizes import format_size


class Destination:
    """Use it through `locked_destination`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / WORK_FOLDER / "incoming"
        self._journal = path / JOURNAL
        try:
            self.previous: StagedModel | None = StagedModel(path, read_manifest(path))
        except ModelstageError as error:
            if error.reason is Reason.MANIFEST_UNSUPPORTED:
                raise
            if error.reason is Reason.STAGE_DAMAGED and not self._journal.exists():
                raise self._conflict(MANIFEST_NAME) from None
            self.previous = None
        self._owned = self._read_journal()

    def reserve(self, size: int) -> None:
        """Make the scratch folder, and refuse now what would run out of space later."""
        files.make_folder(self.scratch)
        volume = shutil.disk_usage(self.path)
        if volume.total and size > volume.free:  # Some network volumes report no size at all.
            raise ModelstageError(
                Reason.VOLUME_FULL,
                f"Staging needs {format_size(size)}, but {self.path} has {format_size(volume.free)} free.",
                "Enlarge the volume, or --exclude files that the model does not need.",
            )

    def publish(self, manifest: Manifest, incoming: dict[str, Path]) -> Manifest:
        """Move the new files in, remove what no longer belongs, and write the manifest last."""
        stale = self._owned - manifest.files.keys()
        incoming = {name: file for name, file in incoming.items() if self._may_write(name, manifest, stale)}
        if not manifest.demands:  # A demand refuses every foreign file.
            refuse_misleading_files(self.path, manifest, self._owned)
        borrowed = manifest.files.keys() - self._owned - incoming.keys()
        manifest = dataclasses.replace(manifest, borrowed=tuple(sorted(borrowed)))
        if not incoming and not stale and self.previous and self.previous.manifest == manifest:
            return manifest
        files.make_folder(self.scratch)
        self._write_journal(self._owned | incoming.keys())
        (self.path / MANIFEST_NAME).unlink(missing_ok=True)
        files.sync_folder(self.path)
        for name in stale:
            self._remove(name)
        for name, file in incoming.items():
            target = self.path / name
            files.make_folder(target.parent)
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)  # Only empty folders are left in it.
            file.replace(target)
        for folder in {parent for name in incoming for parent in Path(name).parents[:-1]}:
            # A run may have died after making it.
            files.add_permissions(self.path / folder, files.FOLDER_MODE)
            files.sync_folder(self.path / folder)
        files.sync_folder(self.path)
        self._write_journal(self._owned - stale)
        files.write_whole(self.path / MANIFEST_NAME, manifest.encode(), scratch=self.scratch, durable=True)
        files.sync_folder(self.path)
        return manifest

    def _may_write(self, name: str, manifest: Manifest, stale: set[str]) -> bool:
        """False if somebody else's identical file is already there. Raises if anything else of theirs is."""
        target = self.path / name
        for parent in map(str, Path(name).parents[:-1]):
            place = self.path / parent
            if parent not in stale and (place.is_symlink() or (place.exists() and not place.is_dir())):
                raise self._conflict(parent)
        if target.is_dir() and not target.is_symlink():
            inside = (p for p in target.rglob("*") if p.is_symlink() or not p.is_dir())
            if {str(p.relative_to(self.path)) for p in inside} - stale:
                raise self._conflict(name)
        elif name not in self._owned and os.path.lexists(target):
            if not is_intact(target, manifest.files[name]):
                raise self._conflict(name)
            return False
        return True

    def _remove(self, name: str) -> None:
        target = self.path / name
        parents = [self.path / parent for parent in Path(name).parents[:-1]]
        if any(parent.is_symlink() for parent in parents) or target.is_dir():
            return  # Whatever is there now is not what we wrote.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            target.unlink()
        for parent in parents:
            with contextlib.suppress(OSError):  # Not empty.
                parent.rmdir()

    def _read_journal(self) -> set[str]:
        try:
            names = msgspec.json.decode(self._journal.read_bytes(), type=set[str])
        except (FileNotFoundError, NotADirectoryError, ValueError):
            manifest = self.previous.manifest if self.previous else None
            return manifest.files.keys() - manifest.borrowed if manifest else set()
        return {name for name in names if is_safe(name) and not is_ours(name)}

    def _write_journal(self, owned: set[str]) -> None:
        self._owned = owned
        data = msgspec.json.encode(sorted(owned))
        files.write_whole(self._journal, data, scratch=self.scratch, durable=True)
        files.sync_folder(self._journal.parent)

    def _conflict(self, name: str) -> ModelstageError:
        problem = f"{self.path / name} is in the way, and modelstage did not write it."
        remedy = "Move it away, or stage into an empty directory."
        return ModelstageError(Reason.DESTINATION_CONFLICT, problem, remedy)


def refuse_inside(source: Path, *written: Path | None) -> None:
    """The source is never written to. Folders are compared by identity, as one may be mounted twice."""
    for place in (Path(os.path.realpath(path)) for path in written if path):
        for folder in (place, *place.parents):
            with contextlib.suppress(OSError):
                if folder.samefile(source):
                    problem = f"{place} would be written to, but lies within the source {source}."
                    remedy = "Choose a directory outside it."
                    raise ModelstageError(Reason.DESTINATION_CONFLICT, problem, remedy)


@contextlib.asynccontextmanager
async def locked_destination(path: Path) -> AsyncIterator[Destination]:
    """Wait for other writers, whose own timeouts bound the wait, then hold the directory."""
    with volume_errors(path):
        files.make_folder(path)
        waiting = False
        while True:
            with files.try_lock(path) as held:
                if held:
                    destination = Destination(path)
                    shutil.rmtree(destination.scratch, ignore_errors=True)
                    try:
                        yield destination
                    finally:
                        shutil.rmtree(destination.scratch, ignore_errors=True)
                    return
            if not waiting:
                log.info("waiting_for_other_fetcher", dest=path)
            waiting = True
            await asyncio.sleep(0.05)


def default_destination(request: StageRequest, options: Options, companion: str = "") -> Path:
    """The same path on every start, node and release, since vLLM keys its compile cache by it."""
    main = Options() if companion else options  # The choice of files is the main model's alone.
    choices = main.include, main.exclude, main.weights, main.ignore_index, companion
    digest = hashlib.sha256(repr((str(request.source), request.endpoint, choices)).encode()).hexdigest()
    name = re.sub(r"[^A-Za-z0-9._-]", "_", request.source.name)[:80]
    models = cache_directory(options) / "models"
    if not (request.source.path and models.is_relative_to(request.source.path)):  # Staging refuses that.
        with volume_errors(models):
            files.make_private_folder(models)  # Adapters and some other weights are staged whole.
    return models / f"{name}-{digest[:12]}"


def cache_directory(options: Options) -> Path:
    if options.cache_dir:
        return options.cache_dir
    folder = Path(variable("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "modelstage"
    try:
        if folder.is_absolute():
            files.make_folder(folder, files.PRIVATE_FOLDER)
            if files.is_writable(folder):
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
