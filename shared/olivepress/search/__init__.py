"""Find the few nodes that must keep their precision."""
