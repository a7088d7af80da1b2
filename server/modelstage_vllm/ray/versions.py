"""Says so when Ray and vLLM are not a pair that is known to work."""

import warnings

from modelstage_vllm import compat


def warn_if_untested() -> None:
    """Call it before importing Ray's LLM libraries, where a wrong pair fails with no word of versions."""
    for problem in compat.untested(compat.WITH_RAY):
        warnings.warn(f"On Ray, {problem} Its `ray` extra installs a pair that works.", stacklevel=1)
