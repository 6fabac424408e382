"""The last preload for ranks that load models. It spares each of them the same work."""

import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# Or each rank's first load would compile the patterns of all families.
get_checkpoint_conversion_mapping("mixtral")
for name in "pytest", "fng._proof", "frozen":
    importlib.import_module(name)
