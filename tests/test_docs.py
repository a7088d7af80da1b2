"""The manual keeps up with the code."""

import re

from modelstage import Reason
from modelstage.model import limits
from modelstage.options import OPTION_NAMES, flag_of
from modelstage.system.sizes import MIB
from testbed.process import ROOT


def test_troubleshooting_has_message_cause_and_fix_for_exactly_the_reasons_there_are():
    _, *parts = re.split(r"^## (.+)\n", (ROOT / "docs/troubleshooting.md").read_text(), flags=re.MULTILINE)
    assert sorted(parts[::2]) == sorted(reason.slug for reason in Reason)
    for slug, text in zip(parts[::2], parts[1::2], strict=True):
        for part in (f"Exit {Reason[slug.upper()].exit_code}.", f"\n> {slug}: ", "**Cause.**", "**Fix.**"):
            assert part in text, slug


def test_every_option_is_described():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in OPTION_NAMES if not re.search(f"`{flag_of(name)}[ `]", text)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
                assert anchor in [each.lower().replace(",", "").replace(" ", "-") for each in headings], (
                    page,
                    anchor,
                )


def test_every_limit_is_stated():
    text = (ROOT / "docs/models.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f"| {value:,}" in text or f"| {value // MIB} MiB" in text, name
