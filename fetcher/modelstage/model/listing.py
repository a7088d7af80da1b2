"""What a listing tells us."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class StoredObject:
    """One version of one object."""

    key: str
    size: int
    etag: str
    modified: float = field(default=0, compare=False, repr=False)
    """When it was written, in seconds since the epoch by the store's clock. 0 if that is unknown."""


@dataclass(frozen=True)
class Page:
    """Part of one folder's listing. `token` asks for the rest."""

    objects: list[StoredObject]
    folders: list[str]
    token: str | None = None


@dataclass(frozen=True)
class Listing:
    """Paths here are relative to the model's folder. Those of folders end in a slash."""

    objects: dict[str, StoredObject]
    folders: frozenset[str] = frozenset()
    skipped_folders: dict[str, str] = field(default_factory=dict)
    """Those that were not entered, each with the reason."""
