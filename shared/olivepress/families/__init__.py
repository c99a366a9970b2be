"""One folder for each architecture. Each sets FAMILY in its `__init__.py`."""
