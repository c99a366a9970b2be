"""Our Olive passes, the Olive runner, and the workarounds for upstream faults."""
