"""Added to each of vLLM's workers, through its --worker-extension-cls."""

import itertools
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.utils.import_utils import resolve_obj_by_qualname

from modelstage_vllm.adapters.settings import AdapterSettings

_TRIAL_ID = 2**31 - 1  # The last that vLLM can hold. It counts its own from 1.


class AdapterTrial:
    """Loads an adapter once before vLLM does, because a load that raises in a worker is not harmless.

    vLLM stops reading its workers' answers at the first failure, and takes those that are left for the
    answers to its next calls.
    """

    def modelstage_try_adapter(self: Any, name: str, path: str) -> tuple[str | None, list[str], bool]:
        """Why this worker cannot load it, which modules it has no layer for, and whether it uses any."""
        try:
            self.add_lora(LoRARequest(name, _TRIAL_ID, path))
            manager = self.model_runner.lora_manager._adapter_manager
            adapter = manager.get_adapter(_TRIAL_ID)
            layers = itertools.chain(manager.modules, *manager.packed_modules.values())
            used = {id(manager._get_lora_layer_weights(adapter, layer)) for layer in layers}
            unused = {module: each for module, each in adapter.loras.items() if id(each) not in used}
            # vLLM joins `base_layer`, half of the stacked experts, to the rest. Zeros are no loss.
            lost = [
                module for module, each in unused.items() if "base_layer" not in module and each.lora_b.any()
            ]
            return None, lost, len(unused) < len(adapter.loras) or bool(adapter.modules_to_save)
        except Exception as error:
            return f"{type(error).__name__}: {error}", [], False
        finally:
            self.remove_lora(_TRIAL_ID)


_theirs = AdapterSettings.received().worker_extension
Extension = type("Extension", (AdapterTrial, *([resolve_obj_by_qualname(_theirs)] if _theirs else [])), {})
