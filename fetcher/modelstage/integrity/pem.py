"""Files of keys and certificates, as people save them. No message shows what a file holds."""

import os
import re
from pathlib import Path

from modelstage.system.sizes import KIB

MAX_PEM_BYTES = 256 * KIB
_DASHES = "-----"
_BEGIN = f"{_DASHES}BEGIN "
_KEY_TEXT = re.compile(r"-----|[{\n]|[A-Za-z0-9+/=]{64}")  # PEM, JSON, or either of them in base64.


def shown(path: Path) -> str:
    """The path, unless a key's text may have been given in place of one."""
    if _KEY_TEXT.search(str(path)) and not os.path.exists(path):
        return "the value given (it looks like a key or PEM text, where the name of a file is expected)"
    return str(path)


def blocks(data: bytes) -> list[tuple[str, str]]:
    """Each block's label and text. This only cuts them apart: `cryptography` and `ssl` parse them."""
    text = data.replace(b"\0", b"").decode("ascii", "ignore")  # PowerShell's `>` writes UTF-16.
    pieces = (piece.split(_DASHES)[:3] for piece in text.split(_BEGIN)[1:])
    return [(piece[0], _BEGIN + _DASHES.join(piece) + _DASHES) for piece in pieces]


def read_blocks(path: Path) -> list[tuple[str, str]]:
    """Raises ValueError with the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PEM_BYTES + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from error
    if len(data) > MAX_PEM_BYTES:
        raise ValueError(f"it is larger than {MAX_PEM_BYTES // KIB} KiB")
    if not (found := blocks(data)):
        raise ValueError("it is not PEM: it has no BEGIN line" if data.strip() else "it is empty")
    if not all(f"END {label}" in text for label, text in found):
        raise ValueError("it is cut short, and has no END line")
    return [block for block in found if block[0] != "EC PARAMETERS"]  # `openssl ecparam` writes these too.
