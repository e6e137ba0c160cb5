"""For tools that still ask for it. The configuration is in pyproject.toml."""

from setuptools import setup

setup()
