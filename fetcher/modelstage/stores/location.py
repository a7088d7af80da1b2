"""A folder in some store."""

from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus

FILE = "file"
HUB = "hf"
"""Its bucket is ORG/NAME, or ORG/NAME@REVISION."""


@dataclass(frozen=True)
class Location:
    """The file system is a store without buckets, whose keys are paths without their first slash."""

    scheme: str
    bucket: str
    prefix: str
    """Empty, or ending in a slash, so that `model` never matches `model-v2`."""

    def __str__(self) -> str:
        return self.uri(self.prefix).removesuffix("/")

    def uri(self, key: str) -> str:
        return f"{self.scheme}://{self.bucket}/{quote(key, errors='surrogateescape') if self.path else key}"

    def at(self, prefix: str) -> "Location":
        return replace(self, prefix=prefix)

    @property
    def path(self) -> Path | None:
        """The folder, if it is on this machine."""
        return Path("/", self.prefix) if self.scheme == FILE else None

    @property
    def name(self) -> str:
        """What to call the model: its folder's name, or the repository's for a Hub cache."""
        folders = self.prefix.split("/")[:-1]
        for folder in folders:
            if folder.startswith("models--"):
                return folder.removeprefix("models--").replace("--", "/")
        return next(filter(None, reversed(folders)), self.bucket)

    def spellings(self) -> list["Location"]:
        """What the user may have meant, likeliest first. Keys can hold `//` and `%20`, but seldom do."""
        single = "".join(f"{part}/" for part in self.prefix.split("/") if part not in ("", "."))
        others = [] if self.path else [self.prefix, unquote(single), unquote_plus(single)]
        return [self.at(prefix) for prefix in dict.fromkeys([single, *others])]
