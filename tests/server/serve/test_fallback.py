import pytest

from modelstage import ModelstageError, Reason
from modelstage_vllm.engine.channel import Event
from modelstage_vllm.serve.supervisor import VllmExit, fast_boot_to_blame, may_try_again

CONFIGURING, FORKED = Event.READING_FLAGS, Event.FORKED


@pytest.mark.parametrize(
    ("ending", "headless", "again"),
    [
        (VllmExit(1), False, True),
        (VllmExit(0), True, True),
        (VllmExit(0), False, False),
        (VllmExit(2), False, False),
        (VllmExit(1, {Event.SERVING}), False, False),
        (VllmExit(1, set(), ModelstageError(Reason.SOURCE_CHANGED, "It changed.", "Wait.")), False, False),
    ],
)
def test_only_an_unexplained_failure_before_serving_may_be_tried_again(ending, headless, again):
    assert may_try_again(ending, headless=headless) == again


@pytest.mark.parametrize(
    ("code", "events", "blamed"),
    [
        (1, [], True),
        (1, [CONFIGURING], False),
        (1, [CONFIGURING, Event.FORK_UNSAFE], True),
        (1, [CONFIGURING, FORKED], True),
        (1, [CONFIGURING, FORKED, Event.SETTINGS_AT_FAULT], False),
        (137, [CONFIGURING, FORKED], False),
    ],
)
def test_the_fast_boot_is_blamed_only_where_it_made_a_difference(code, events, blamed):
    assert bool(fast_boot_to_blame(VllmExit(code, set(events)), in_group=False)) == blamed


def test_one_node_of_several_tries_again_only_before_it_has_met_the_others():
    assert fast_boot_to_blame(VllmExit(1, {CONFIGURING, FORKED}), in_group=True)
    met = VllmExit(1, {CONFIGURING, FORKED, Event.RANKS_MET})
    assert not fast_boot_to_blame(met, in_group=True)
    assert fast_boot_to_blame(met, in_group=False)
