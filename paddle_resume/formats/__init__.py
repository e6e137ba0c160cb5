"""This package turns the bytes of each checkpoint format into pieces. It needs no Paddle."""
