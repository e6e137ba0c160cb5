"""This package reads the formats of PaddleNLP itself."""
