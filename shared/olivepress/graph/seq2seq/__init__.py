"""The graphs of T5, BART and Marian."""
