"""Checkpoints on disk: files, manifest, commit, catalog and retention. No Paddle."""
