"""Runs a framework's module, and then prints the tokens that a layer took in its last call."""

import runpy
import sys

from transformers.models.llama.modeling_llama import LlamaMLP

counts, call = [], LlamaMLP.__call__
LlamaMLP.__call__ = lambda module, hidden: counts.append(hidden.shape[:2].numel()) or call(module, hidden)
del sys.argv[0]
if sys.argv[0].startswith("axolotl"):  # on several ranks it would load the model on GPUs
    from axolotl.loaders import ModelLoader

    configure = ModelLoader._set_device_map_config
    ModelLoader._set_device_map_config = lambda loader: loader.cfg.update(device_map=None) or configure(loader)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
print(f"last tokens {counts[-1]}, with ringattn_nn: {'ringattn_nn' in sys.modules}", flush=True)
