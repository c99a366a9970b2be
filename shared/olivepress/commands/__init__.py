"""One plain function per verb. These are the Python API."""
