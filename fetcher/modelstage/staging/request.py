"""What to stage, from where and with what proof, and what counts as staged already."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET

from modelstage.errors import ModelstageError
from modelstage.model.layout import Role
from modelstage.model.listing import StoredObject
from modelstage.model.skip_rules import Selection
from modelstage.options import Options
from modelstage.policy import Policy, selection_of
from modelstage.proof import prove
from modelstage.staged import Manifest, StagedFile, StagedModel, read_intact
from modelstage.status.progress import Progress
from modelstage.status.records import Stages
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.interface import Store
from modelstage.stores.location import Connection, Location

OnDisk = Callable[[str, StoredObject], bytes | None]
"""Gives what an earlier run staged of an object, if that is intact."""


@dataclass(frozen=True, kw_only=True)
class StageRequest:
    """All that staging needs but credentials. It holds no secret, so it may travel to other nodes."""

    source: Location
    policy: Policy
    connection: Connection | None
    timeout: float
    max_staged_size: int
    role: Role = "model"
    selection: Selection = dataclasses.field(default_factory=Selection)
    shard_key: str | None = None
    """Of one shard of the pinned model. One revision can be in several snapshots, and an old one may go."""
    node_cache: Path | None = None
    """None for a folder, which is read in place."""
    node_cache_size: int | None = None
    follows_main: bool = False
    """For a companion, which cannot be pinned: in an outage, the revision that the node saw last will do."""
    stages: Stages | None = None
    """This node's part of a pipeline, which is all that its cache needs to have."""

    @classmethod
    def for_source(
        cls, source: Location, policy: Policy, options: Options, known: Connection | None = None
    ) -> "StageRequest":
        """Without the choice of files, which speaks of the main model alone."""
        connection = connection_for(source, options, known)
        return cls(
            source=source,
            policy=policy,
            connection=connection,
            timeout=options.timeout,
            max_staged_size=options.max_staged_size,
            node_cache=options.node_cache if connection else None,
            node_cache_size=options.node_cache_size,
        )

    @classmethod
    def for_model(cls, source: Location, options: Options, *, main: bool = True) -> "StageRequest":
        """For a command's source. Those after the first are companions."""
        policy = Policy.of(options)
        return dataclasses.replace(
            cls.for_source(source, policy if main else policy.for_companion(), options),
            selection=selection_of(options),
            follows_main=policy.is_pinned and not main,
            stages=Stages.hinted(options.pipeline_stage if main else None),
        )

    @classmethod
    def from_manifest(cls, manifest: Manifest, policy: Policy, options: Options) -> "StageRequest":
        """For what was staged before. Its demands still hold."""
        return dataclasses.replace(
            cls.for_source(manifest.location, policy.joined(manifest.demands), options, manifest.connection),
            role="model" if manifest.kind == "presharded" else manifest.kind,
            selection=manifest.selection,
            # It may have been staged with a larger limit than this process has.
            max_staged_size=options.max_staged_size + sum(file.size for file in manifest.files.values()),
            shard_key=next((shard.key for shard in manifest.shards.values() if policy.revision), None),
        )

    def open_store(self, progress: Progress) -> Store:
        return open_store(self.source, self.connection, self.timeout, progress)

    @property
    def endpoint(self) -> str | None:
        return self.connection.endpoint if self.connection else None

    def has_source_of(self, manifest: Manifest) -> bool:
        theirs = manifest.source, manifest.bucket, manifest.connection and manifest.connection.endpoint
        return theirs == (str(self.source), self.source.bucket, self.endpoint)

    def asks_for(self, manifest: Manifest) -> bool:
        """Whether this is the model asked for, by the manifest's own account. It is still to be proved."""
        return (
            self.has_source_of(manifest)
            and manifest.selection == self.selection
            and (manifest.kind == self.role or (self.role == "model" and manifest.kind != "tokenizer"))
            and manifest.satisfies(self.policy.revision)
            and self.shard_key in (None, *(shard.key for shard in manifest.shards.values()))
            and all(manifest.digest in (None, each.digest) for each in self.policy.demands if each.digest)
        )


def find_staged_model(request: StageRequest, dest: Path) -> StagedModel | None:
    """The intact model in `dest`, if this request may have made it. The store is not asked."""
    try:
        staged = StagedModel.open(dest)
        prove(staged, Policy(verify=False))
    except ModelstageError:
        return None
    manifest, ours, theirs = staged.manifest, request.connection, staged.manifest.connection
    same = request.asks_for(manifest) and manifest.demands == request.policy.demands
    return staged if same and (not ours or not theirs or ours.has_settings_of(theirs)) else None


def reader_of(request: StageRequest, earlier: StagedModel | None) -> OnDisk:
    def on_disk(path: str, stored: StoredObject) -> bytes | None:
        staged = find_staged_file(request, earlier, path, stored)
        return read_intact(earlier.path / path, staged) if staged and earlier else None

    return on_disk


def find_staged_file(
    request: StageRequest, earlier: StagedModel | None, path: str, stored: StoredObject
) -> StagedFile | None:
    """An earlier run's record of this very object. Its file may since have been damaged."""
    if earlier is None or not request.has_source_of(earlier.manifest):
        return None  # Not every store's ETags depend on the content alone.
    manifest = earlier.manifest
    staged = manifest.files.get(path)
    origin = manifest.shards.get(path) or staged
    same = origin and (origin.etag, origin.size) == (stored.etag, stored.size)
    return staged if origin and same and origin.modified in (UNSET, stored.modified) else None
