"""The last preload of the process from which ranks are forked. It spares each of them the same work."""

import gc

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# Or each rank's first load would compile the patterns of all families.
get_checkpoint_conversion_mapping("mixtral")
# Or a rank's first full collection would copy every page that holds one.
gc.freeze()
