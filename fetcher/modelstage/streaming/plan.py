"""What a reader is given at its start: the pieces of one revision, and what their bytes must hash to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from modelstage.integrity.checks import Check
from modelstage.integrity.evidence import Evidence
from modelstage.model.listing import StoredObject
from modelstage.options import Options
from modelstage.pieces.layout import Piece, cut, cut_by_place, identity_of
from modelstage.proof import Proof
from modelstage.staged import Manifest, ShardRead
from modelstage.streaming.tuning import Host, Tuning, tune

FIRST_LOAD = "model 1"
"""The purpose of the load for which `serve` starts a reader."""


@dataclass(frozen=True)
class ShardPlan:
    """`checks` are those of the evidence that do not follow the pieces. The first begins in the `header`."""

    path: str
    stored: StoredObject
    pieces: list[Piece]
    header: bytes = b""
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The shards are in the order in which they are read."""

    manifest: Manifest
    shards: list[ShardPlan]
    options: Options
    tuning: Tuning
    evidence: Evidence | None = None
    """None if nothing is to be verified."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Settings for the streamer, which win over the environment."""
    is_sample: bool = False

    @classmethod
    def of(
        cls,
        proof: Proof,
        options: Options,
        ranks: int,
        *,
        parsed: Mapping[str, ShardRead] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Self:
        """For all that any rank may want. `parsed` has the unfiltered reads that are at hand, by key."""
        manifest, evidence, shards = proof.staged.manifest, proof.evidence, []
        for path in in_reading_order(manifest):
            stored = manifest.shards[path].stored
            pieces = cut(proof, path, (parsed or {}).get(stored.key))
            if not proof.policy.verify or (pieces and pieces[0].checks):  # `prove` has checked that header.
                shards.append(ShardPlan(path, stored, pieces))
            else:
                checks = evidence.part_checks(path, stored.size)
                shards.append(ShardPlan(path, stored, pieces, proof.staged.content(path), checks))
        return cls(
            manifest=manifest,
            shards=shards,
            options=options,
            evidence=evidence.for_messages() if proof.policy.verify else None,
            tuning=tuning_for(manifest, options, ranks, variables or {}),
            variables=variables or {},
        )

    @classmethod
    def for_sample(cls, manifest: Manifest, reads: list[ShardRead], timeout: float) -> Self:
        """To try the store on a model that is not staged. It uses no cache, and verifies nothing."""
        shards = []
        for read in reads:
            whole = read.tensors[0].offset, read.tensors[-1].offset + read.tensors[-1].size
            shards.append(ShardPlan(read.shard.key, read.shard.stored, cut_by_place(manifest, read, whole)))
        tuning = tuning_for(manifest, options := Options(timeout=timeout), 1, {})
        return cls(manifest=manifest, shards=shards, options=options, tuning=tuning, is_sample=True)


def tuning_for(manifest: Manifest, options: Options, ranks: int, variables: Mapping[str, str]) -> Tuning:
    total = sum(shard.size for shard in manifest.shards.values())
    settings = {**os.environ, **variables}
    return tune(Host.here(), settings, manifest.connection, ranks=ranks, total=total, most=options.head_start)


def in_reading_order(manifest: Manifest) -> list[str]:
    return sorted(manifest.shards, key=lambda path: manifest.shards[path].side)


def reader_name(proof: Proof, options: Options, purpose: str) -> str:
    """What ranks that may share a reader have in common: their container, their model and its checks.

    Pods on the host's network share the names of abstract sockets, but not a namespace of processes.
    """
    container = os.getuid(), os.stat("/proc/self/ns/pid").st_ino, options.state_dir, options.node_cache
    checks = proof.policy.verify, proof.policy.demands
    return f"modelstage-reader-{identity_of(*container, proof.staged.manifest.encode(), *checks, purpose)}"
