"""This package decides which checkpoint to resume and which to delete. It needs no Paddle."""
