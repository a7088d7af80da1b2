"""Compile whatever this Python can import and has no bytecode for. The last build step of each image.

A pod's root is read-only, so each process of each start would otherwise compile what it imports. uv leaves no
bytecode by default, and Docker's Python images have none for the standard library.
"""

import compileall
import os
import re
import sys

TEST_SUITES = re.compile(r"/(tests?|idle_test)/")

if __name__ == "__main__":
    # The first entry is this script's folder.
    for folder in filter(os.path.isdir, sys.path[1:]):
        # Packages ship templates and samples that do not compile, and that nothing imports.
        compileall.compile_dir(folder, quiet=2, rx=TEST_SUITES, workers=0)
