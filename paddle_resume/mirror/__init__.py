"""A copy of a run's checkpoints in an object store."""
