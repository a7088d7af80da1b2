"""What a user insists on. Whoever gets a demand proves it or refuses the model."""

from dataclasses import dataclass, field

from modelstage.model.skip_rules import Selection


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Even an empty one requires that all weights are verified. It holds no secret, and names no file."""

    digest: str | None = None
    trusted: str = ""
    """Public keys and certificates in PEM, one of which must stand behind the signature."""
    signers: tuple[str, ...] = ()
    selection: Selection = field(default_factory=Selection)
    """Which of the listed or signed files the user has chosen to do without."""


Demands = tuple[Demand, ...]
"""The fetcher and the server may each have their own, and all must hold."""
