"""How to reach a store: what the fetcher found to work, and the streamer then uses."""

from dataclasses import dataclass, field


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

    @property
    def url(self) -> str:
        return self.endpoint or f"https://s3.{self.region}.amazonaws.com"

    @property
    def tls(self) -> bool:
        return self.url.startswith("https:")

    def has_settings_of(self, other: "Connection") -> bool:
        """The same but for the region and the addressing, which the store may have corrected."""
        return (self.endpoint, self.anonymous, self.ca) == (other.endpoint, other.anonymous, other.ca)
