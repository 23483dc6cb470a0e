import importlib.util

if importlib.util.find_spec("transformers") is None:
    collect_ignore = ["test_triton_llama.py"]
