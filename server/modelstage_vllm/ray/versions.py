"""Says so when Ray and vLLM are not a pair that is known to work."""

import warnings

from modelstage_vllm import compat


def warn_if_untested() -> None:
    """Call it before importing Ray's LLM libraries, where a wrong pair fails with no word of versions."""
    if not compat.is_tested_on_ray():
        pairs = (f"Ray 2.{ray[1]} with vLLM 0.{vllm[1]}" for ray, vllm in compat.VLLM_BY_RAY.items())
        found = f"Ray {compat.version_of('ray')} with vLLM {compat.version_of('vllm')}"
        warnings.warn(f"modelstage is tested on {' and '.join(pairs)}, and found {found}.", stacklevel=1)
