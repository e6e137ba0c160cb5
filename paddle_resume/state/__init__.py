"""This package turns live Paddle objects into pieces and plain values, and back. Start at `training.py`."""
