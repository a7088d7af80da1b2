"""Keeps secrets out of what we print, and keeps foreign text from acting on a terminal or a log."""

import re

SECRET_NAME = (
    r"(?:keys?|token|secrets?|passw(?:or)?d|passphrase|connection_string|credentials?|auth(?:orization)?)"
)
"""How the name of a flag, a variable or a JSON key ends if its value is a secret."""
MASK = "***"
_MAX_LENGTH = 3000  # Kubernetes keeps 4096 bytes of a termination message.
_MIN_SECRET_LENGTH = 6  # Masking a shorter value would shred ordinary words.
_PEM = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z0-9 ]*-----|$)"
# At least one line of PEM, and the lines after it. Unlike a path, it is full of capitals and small letters.
_BASE64 = (
    r"(?<![A-Za-z0-9+/])(?=(?:[a-z0-9+/]*+[A-Z]){12})(?=(?:[A-Z0-9+/]*+[a-z]){8})"
    r"[A-Za-z0-9+/]{60,}(?:(?:\s|\\[rn])+(?:[A-Za-z0-9+/]{16,}|[A-Za-z0-9+/]+(?==)))*=*"
)
_URL_USER = r"(?<=://)(?:[^\s/@:]*:[^\s/]*|(?<!hf://)[^\s/@]+)(?=@)"  # In hf://, a revision follows the @.
_SECRET_SHAPES = re.compile(f"{_PEM}|{_BASE64}|{_URL_USER}")
_URL_QUERY = re.compile(r"""(://[^\s?]{1,2000}\?)[\w.-]+=[^\s'"]*""")  # As in a presigned URL.
_secrets: set[str] = set()


def remember_secrets(*values: str | None) -> None:
    """Mask these from now on: stores echo credentials in their error messages."""
    _secrets.update(value for value in values if value and len(value) >= _MIN_SECRET_LENGTH)


def safe_text(text: str) -> str:
    """One bounded, printable line without a known secret, a key's text, or a URL's password or query."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _URL_QUERY.sub(rf"\1{MASK}", _SECRET_SHAPES.sub(MASK, text))
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 1] + "…"
