"""Because of this file, pytest lets the tests in the folders below import the helpers beside it."""
