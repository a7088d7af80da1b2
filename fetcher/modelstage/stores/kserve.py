"""What KServe hands a storage initializer beyond plain variables."""

import json
from typing import Any

from modelstage.errors import ModelstageError, Reason
from modelstage.options import bool_variable
from modelstage.system.environment import clean, variable


def storage_config() -> dict[str, str]:
    """STORAGE_CONFIG under its override, if it is for S3. Its values win over the variables."""
    merged: dict[str, Any] = {}
    for name in ("STORAGE_CONFIG", "STORAGE_OVERRIDE_CONFIG"):
        try:
            merged |= json.loads(variable(name) or "{}")
        except (ValueError, TypeError):
            # The value holds keys, so it is not shown.
            raise ModelstageError(
                Reason.BAD_SETTING, f"{name} is not a JSON object.", "Correct the storage-config Secret."
            ) from None
    if merged.get("type") != "s3":
        return {}
    return {key: text for key, value in merged.items() if value is not None and (text := clean(str(value)))}


def patterns(name: str) -> tuple[str, ...]:
    """STORAGE_ALLOW_PATTERNS or STORAGE_IGNORE_PATTERNS: a JSON array or a comma list."""
    text = variable(name) or ""
    try:
        items = json.loads(text)
    except ValueError:
        items = None
    if not isinstance(items, list):
        items = text.split(",")
    return tuple(filter(None, (clean(str(item)) for item in items)))


def ca_bundle() -> str | None:
    folder = variable("CA_BUNDLE_VOLUME_MOUNT_POINT")
    return f"{folder}/cabundle.crt" if folder and variable("CA_BUNDLE_CONFIGMAP_NAME") else None


def refuse_confidential_models() -> None:
    if bool_variable("CONFIDENTIAL_ENABLED"):
        raise ModelstageError(
            Reason.BAD_SETTING,
            "CONFIDENTIAL_ENABLED is set, but encrypted weights cannot be streamed.",
            "Use KServe's own storage initializer for this model.",
        )
