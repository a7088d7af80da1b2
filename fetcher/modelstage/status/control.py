"""The few things in a record that another process acts on. All the rest is only reported."""

from collections.abc import Mapping

from modelstage.status.records import Failure, Load, Record, Stages

Records = Mapping[str, Record]


def first_final_failure(records: Records) -> Failure | None:
    """The supervisor ends the start with this. Those after it are ranks that it brought down."""
    finals = (record.failure for record in records.values() if record.failure and record.failure.final)
    return min(finals, key=lambda failure: failure.at, default=None)


def loads_of(records: Records) -> list[Load]:
    """Head start stops at the first, and tops up the node cache after the last. The watchdog times each."""
    return [record.load for record in records.values() if record.load]


def head_start_declined(records: Records) -> bool:
    return not all(record.wants_head_start for record in records.values())


def stages_of(records: Records) -> Stages | None:
    """Head start fetches only their layers."""
    return next((record.stages for record in records.values() if record.stages), None)


def boot_is_blamed_on(cause: str, records: Records) -> bool:
    """This decides whether the supervisor starts vLLM again."""
    return any(record.boot_blame == cause for record in records.values())
