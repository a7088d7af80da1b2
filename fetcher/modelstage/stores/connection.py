"""How to reach a store: what the fetcher found to work, and the streamer then uses."""

from dataclasses import dataclass, field, replace

from msgspec import UNSET, UnsetType


@dataclass(frozen=True, kw_only=True)
class Connection:
    """The manifest records it, so it holds no secret."""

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
