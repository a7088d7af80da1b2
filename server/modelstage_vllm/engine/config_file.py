"""vLLM's --config: a YAML file that stands for flags."""

import json
from pathlib import Path
from typing import Any

from modelstage.errors import ModelstageError, Reason


def read_config(path: str) -> tuple[list[str], dict[str, bool]]:
    """What vLLM puts before the command line, and the file's switches."""
    result, config = [], _read(path)
    for key, value in config.items():
        if key == "config":
            raise _unreadable(path, "vLLM would ignore the file that it names", "Merge the two.")
        if key in ("api-key", "api_key") and value == []:
            raise _unreadable(path, "its list of API keys is empty", "Give a key, or leave the list out.")
        if isinstance(value, bool) and "." in str(key):
            raise _unreadable(path, f"vLLM would not pass on the value of {key}", "Put it in quotes.")
        try:
            if value is not False and value != []:
                result += ["--" + key, *_values(value)]
        except (TypeError, ValueError, RecursionError):
            cause = f"YAML takes something in {key} for a date or another type that vLLM cannot pass on"
            raise _unreadable(path, cause, "Put it in quotes.") from None
    return result, {str(key).replace("_", "-"): on for key, on in config.items() if isinstance(on, bool)}


def _values(value: object) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    if isinstance(value, dict):
        return [json.dumps(value)]
    return [] if value is True else [str(value)]


def _read(path: str) -> dict[Any, Any]:
    import yaml  # vLLM depends on it.

    if not path.endswith((".yaml", ".yml")):
        raise _unreadable(path, "vLLM needs a name that ends in .yaml or .yml")
    try:
        config = yaml.safe_load(Path(path).read_text())
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
    except Exception as error:  # A bad date or tag raises whatever its constructor does.
        # A parser's message quotes the file, which may hold an API key.
        mark = getattr(error, "problem_mark", None)
        raise _unreadable(
            path, "it is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")
        ) from None
    if not isinstance(config, dict):
        raise _unreadable(path, "it is not a YAML mapping")
    return config


def _unreadable(path: str, cause: str | None, remedy: str = "Correct --config.") -> ModelstageError:
    return ModelstageError(Reason.BAD_SETTING, f"Cannot read {path}: {cause}.", remedy)
