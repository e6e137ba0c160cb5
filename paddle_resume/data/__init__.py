"""This package decides the order of samples, records the place in it, and finds that place again on a resume.

`loader.ResumableLoader` is the entry point. It reads through one of three sources: `indexed` for map-style datasets,
`streams` for iterable datasets, and `replay` for loaders of an unknown kind.
"""
