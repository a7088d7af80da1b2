"""Moved."""

from modelstage.pieces.outage import missing_bytes as missing_bytes
