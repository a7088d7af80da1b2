"""What to stage, and from where."""

import dataclasses
from dataclasses import dataclass

from modelstage.manifest import Manifest
from modelstage.model.skip_rules import Selection
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.stores import kserve
from modelstage.stores.connection import Connection
from modelstage.stores.factory import connection_for, open_store
from modelstage.stores.interface import Store
from modelstage.stores.location import Location


@dataclass(frozen=True, kw_only=True)
class StageRequest:
    """All that staging needs but credentials. It holds no secret, so it may travel to other nodes."""

    source: Location
    connection: Connection | None
    timeout: float
    max_staged_size: int
    selection: Selection = dataclasses.field(default_factory=Selection)
    expect_revision: str | None = None
    tokenizer: bool = False
    shard_key: str | None = None
    """Of one shard of the pinned model. One revision can be in several snapshots, and an old one may go."""

    @classmethod
    def for_source(
        cls, source: Location, options: Options, known: Connection | None = None
    ) -> "StageRequest":
        """Without the options that speak of the main model alone: its pin and its choice of files."""
        connection = connection_for(source, options, known)
        return cls(
            source=source,
            connection=connection,
            timeout=options.timeout,
            max_staged_size=options.max_staged_size,
        )

    @classmethod
    def for_model(cls, source: Location, options: Options, *, pinned: bool = True) -> "StageRequest":
        selection = Selection(
            include=options.include,
            exclude=options.exclude + kserve.patterns("STORAGE_IGNORE_PATTERNS"),
            only=kserve.patterns("STORAGE_ALLOW_PATTERNS"),
            weights=options.weights,
            ignore_index=options.ignore_index,
        )
        pin = options.expect_revision if pinned else None
        return dataclasses.replace(cls.for_source(source, options), selection=selection, expect_revision=pin)

    @classmethod
    def from_manifest(cls, manifest: Manifest, options: Options, *, pinned: bool) -> "StageRequest":
        """For what was staged before: the same revision if `pinned`, else whatever is there now."""
        return dataclasses.replace(
            cls.for_source(manifest.location, options, manifest.connection),
            selection=manifest.selection,
            # It may have been staged with a larger limit than this process has.
            max_staged_size=options.max_staged_size + sum(file.size for file in manifest.files.values()),
            expect_revision=manifest.revision if pinned else None,
            tokenizer=manifest.kind == "tokenizer",
            shard_key=next((shard.key for shard in manifest.shards.values() if pinned), None),
        )

    def open_store(self, progress: Progress) -> Store:
        return open_store(self.source, self.connection, self.timeout, progress)

    @property
    def endpoint(self) -> str | None:
        return self.connection.endpoint if self.connection else None
