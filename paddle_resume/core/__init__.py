"""This package holds the pieces, their geometry, the plans and the manifest. It needs no Paddle."""
