"""This package saves and loads one checkpoint."""
