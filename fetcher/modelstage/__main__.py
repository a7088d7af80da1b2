"""`python -m modelstage`."""

from modelstage.cli import main

main()
