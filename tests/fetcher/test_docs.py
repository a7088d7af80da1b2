"""The manual keeps up with the code."""

import re

from modelstage import Reason
from modelstage.model import limits
from modelstage.sizes import MIB
from tests.support.process import ROOT


def test_troubleshooting_has_message_cause_and_fix_for_exactly_the_reasons_there_are():
    _, *parts = re.split(r"^## (.+)\n", (ROOT / "docs/troubleshooting.md").read_text(), flags=re.MULTILINE)
    assert sorted(parts[::2]) == sorted(reason.slug for reason in Reason)
    for slug, text in zip(parts[::2], parts[1::2], strict=True):
        for part in (f"Exit {Reason[slug.upper()].exit_code}.", f"\n> {slug}: ", "**Cause.**", "**Fix.**"):
            assert part in text, slug


def test_every_limit_is_stated():
    text = (ROOT / "docs/models.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f"| {value:,}" in text or f"| {value // MIB} MiB" in text, name
