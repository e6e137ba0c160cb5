"""Folders in the formats of PaddleNLP itself. No Paddle."""
