import pytest

from modelstage import ModelstageError, Reason
from modelstage.status.records import Record
from modelstage_vllm.serve.fallback import fast_boot_to_blame, may_try_again
from modelstage_vllm.serve.supervisor import VllmExit

IMPORTING = Record(boot_steps={"import": 1})
CONFIGURING = Record(boot_steps={"import": 1, "configure": 2})
FORKED, SPAWNED = Record(boot_method="fork"), Record(boot_method="spawn")


@pytest.mark.parametrize(
    ("ending", "headless", "again"),
    [
        (VllmExit(1, served=False), False, True),
        (VllmExit(0, served=False), True, True),
        (VllmExit(0, served=False), False, False),
        (VllmExit(2, served=False), False, False),
        (VllmExit(1, served=True), False, False),
        (VllmExit(1, False, ModelstageError(Reason.SOURCE_CHANGED, "It changed.", "Wait.")), False, False),
    ],
)
def test_only_an_unexplained_failure_before_serving_may_be_tried_again(ending, headless, again):
    assert may_try_again(ending, headless=headless) == again


@pytest.mark.parametrize(
    ("code", "records", "blamed"),
    [
        (1, [IMPORTING], True),
        (1, [], True),
        (1, [CONFIGURING], False),
        (1, [CONFIGURING, Record(boot_blame="fork")], True),
        (1, [CONFIGURING, FORKED], True),
        (1, [CONFIGURING, SPAWNED], False),
        (1, [CONFIGURING, FORKED, Record(boot_blame="settings")], False),
        (137, [CONFIGURING, FORKED], False),
    ],
)
def test_the_fast_boot_is_blamed_only_where_it_made_a_difference(code, records, blamed):
    assert (
        bool(fast_boot_to_blame(VllmExit(code, served=False), dict(enumerate(records)), in_group=False))
        == blamed
    )


def test_one_node_of_several_tries_again_only_before_it_has_met_the_others():
    ending, records = VllmExit(1, served=False), {"api": CONFIGURING, "worker": FORKED}
    assert fast_boot_to_blame(ending, records, in_group=True)
    records["rank-0"] = Record(boot_steps={"model": 3})
    assert not fast_boot_to_blame(ending, records, in_group=True)
    assert fast_boot_to_blame(ending, records, in_group=False)
