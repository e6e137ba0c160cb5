"""Live Paddle objects to and from pieces and plain values."""
