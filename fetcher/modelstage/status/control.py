"""The few things in a record that head start acts on. All the rest is only reported."""

from collections.abc import Mapping

from modelstage.status.records import Load, Record, Stages

Records = Mapping[str, Record]


def loads_of(records: Records) -> list[Load]:
    """Head start stops at the first, and tops up the node cache after the last."""
    return [record.load for record in records.values() if record.load]


def head_start_declined(records: Records) -> bool:
    return not all(record.wants_head_start for record in records.values())


def stages_of(records: Records) -> Stages | None:
    """Head start fetches only their layers."""
    return next((record.stages for record in records.values() if record.stages), None)
