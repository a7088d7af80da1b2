"""Environment variables as they really arrive from Secrets and .env files."""

import os

# Editors and chat programs add byte order marks and zero-width spaces, which str.strip() keeps.
_INVISIBLE = "\ufeff\u200b \t\r\n"


def clean(value: str | None) -> str | None:
    """Without stray whitespace or surrounding quotes. Empty counts as unset."""
    value = (value or "").strip(_INVISIBLE).strip()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1].strip()
    return value or None


def variable(*names: str) -> str | None:
    """The first of these variables that has a value."""
    return next(filter(None, (clean(os.environ.get(name)) for name in names)), None)


def parse_bool(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("expected true or false")


def tidy_environment() -> None:
    """Clean, in place, the variables that botocore, the streamer and vLLM read for themselves."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RUNAI_STREAMER_"))]:
        if not (value := variable(name)):
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    # A Service named "vllm" makes Kubernetes inject this, and vLLM then fails to parse it.
    if "://" in os.environ.get("VLLM_PORT", ""):
        del os.environ["VLLM_PORT"]
