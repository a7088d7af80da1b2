"""The manual's examples, as they are written."""

import re

from testbed.process import ROOT


def example(page: str, name: str) -> str:
    """The code block of docs/`page` whose first line is the comment `# name`."""
    text = (ROOT / "docs" / page).read_text()
    (block,) = re.findall(rf"^```\w+\n(# {re.escape(name)}\n.*?)^```", text, re.DOTALL | re.MULTILINE)
    return block
