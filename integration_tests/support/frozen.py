"""The last preload of the process from which ranks are forked."""

import gc

# Or a rank's first full collection would copy every page that holds an object.
gc.freeze()
