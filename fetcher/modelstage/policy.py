"""What a model must prove before it is used. Every way in makes one Policy, and every check reads it."""

import re
from dataclasses import dataclass, replace

from modelstage.errors import ModelstageError, Reason
from modelstage.integrity.demand import Demand, Demands
from modelstage.model.skip_rules import Selection
from modelstage.options import Options
from modelstage.stores import kserve
from modelstage.stores.location import Connection


@dataclass(frozen=True, kw_only=True)
class Policy:
    """It holds no secret and names no file, so it can travel to vLLM's workers and to other nodes."""

    revision: str | None = None
    """How the revision must begin."""
    demands: Demands = ()
    verify: bool = True
    """Whether bytes are checked at all. Always so under a demand."""
    store: Connection | None = None
    """A server's own settings, where it cannot believe those in a manifest."""

    @classmethod
    def of(cls, options: Options) -> "Policy":
        """For the main model. This reads the trusted keys."""
        policy = cls(revision=options.expect_revision, verify=options.verify != "off")
        if not (options.verify == "require" or options.expect_digest or options.signed_by or options.signer):
            return policy
        if not policy.verify:
            raise ModelstageError(
                Reason.BAD_SETTING,
                "--verify is off, so no digest or signature can be demanded.",
                "Leave out one or the other.",
            )
        trusted = ""
        if options.signed_by or options.signer:
            from modelstage.integrity import trust  # Late: most starts need no cryptography.

            trusted = trust.read_trusted(options.signed_by) if options.signed_by else ""
            trust.check_signers(trusted, options.signer)
        digest, selection = options.expect_digest, selection_of(options)
        demand = Demand(digest=digest, trusted=trusted, signers=options.signer, selection=selection)
        return policy.joined((demand,))

    def for_companion(self) -> "Policy":
        """An adapter, a draft or a tokenizer needs evidence and the same signers, but has no pins."""
        demands = tuple(replace(demand, digest=None) for demand in self.demands)
        return replace(self, revision=None, demands=()).joined(demands)

    def joined(self, demands: Demands) -> "Policy":
        """With somebody else's demands too, such as the fetcher's. All of them must hold."""
        demands = tuple(dict.fromkeys((*self.demands, *demands)))
        return replace(self, demands=demands, verify=self.verify or bool(demands))

    def pinned_to(self, revision: str | None) -> "Policy":
        return replace(self, revision=revision)

    @property
    def is_pinned(self) -> bool:
        return bool(self.revision) or any(demand.digest for demand in self.demands)

    @property
    def authenticates(self) -> bool:
        """Whether it must hold against somebody who can write to the bucket or the staged directory."""
        return any(demand.digest or demand.trusted for demand in self.demands)


def selection_of(options: Options) -> Selection:
    return Selection(
        include=options.include,
        exclude=options.exclude + kserve.patterns("STORAGE_IGNORE_PATTERNS"),
        only=kserve.patterns("STORAGE_ALLOW_PATTERNS"),
        weights=options.weights,
        ignore_index=options.ignore_index,
    )


def own_connection(ours: Connection, recorded: Connection) -> Connection:
    """Ours, with no more of a manifest's than the store's own corrections. They lead to no other host."""
    if not re.fullmatch(r"[A-Za-z0-9-]+", recorded.region) or recorded.addressing not in ("path", "virtual"):
        problem = "Its manifest has a region or an addressing that no store can have given."
        raise ModelstageError(Reason.STAGE_DAMAGED, problem, "Stage it again, into an empty directory.")
    if ours.endpoint != recorded.endpoint:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"Its manifest names the store at {recorded.url}, but this process is set up for {ours.url}, "
            "and a manifest is not believed when a digest or a signature is demanded.",
            "Give the server the fetcher's endpoint and CA. If it has them, the manifest was edited.",
        )
    return replace(ours, region=recorded.region, addressing=recorded.addressing)
