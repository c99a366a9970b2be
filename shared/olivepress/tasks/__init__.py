"""One folder for each kind of input and output. Each sets TASK in its `__init__.py`."""
