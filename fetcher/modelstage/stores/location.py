"""Where a model is: its folder in some store, and how to reach that store."""

import copyreg
import pkgutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, unquote, unquote_plus

from msgspec import UNSET, UnsetType

# UNSET names no module, so pickle would search all loaded ones, which sets off transformers' lazy imports.
copyreg.pickle(UnsetType, lambda _: (pkgutil.resolve_name, ("msgspec:UNSET",)))


@dataclass(frozen=True, kw_only=True)
class Connection:
    """What the fetcher found to work, and the streamer then uses. The manifest has it, but no secret."""

    in_flight_variable: ClassVar[str] = "RUNAI_STREAMER_S3_MAX_INFLIGHT_MIB"
    """Bounds what each of the streamer's clients has requested."""
    rate_variable: ClassVar[str] = "RUNAI_STREAMER_S3_TARGET_GBPS"
    """Decides how many connections each may open."""
    endpoint: str | None
    """None means AWS itself."""
    region: str
    addressing: str
    """`path` or `virtual`; `auto` only until the store has answered."""
    anonymous: bool
    ca: str = field(default="", repr=False)
    """PEM certificates to trust besides the public ones."""
    fips: bool | UnsetType = UNSET
    dual_stack: bool | UnsetType = UNSET
    """Which of AWS's own hosts to ask. These two are in the manifest only when they are true."""

    @property
    def url(self) -> str:
        service = "s3" + "-fips" * (self.fips is True) + ".dualstack" * (self.dual_stack is True)
        return self.endpoint or f"https://{service}.{self.region}.amazonaws.com"

    @property
    def tls(self) -> bool:
        return self.url.startswith("https:")

    def has_settings_of(self, other: "Connection") -> bool:
        """The same but for the region and the addressing, which the store may have corrected."""
        return replace(self, region=other.region, addressing=other.addressing) == other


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
