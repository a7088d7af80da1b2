"""Moved."""

from modelstage.pieces.outage import find_copies as find_copies
from modelstage.pieces.outage import keep_copy as keep_copy
from modelstage.pieces.outage import origin_of as origin_of
from modelstage.pieces.outage import unpack_files as unpack_files
from modelstage.pieces.outage import unpack_manifest as unpack_manifest
