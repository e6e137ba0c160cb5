"""This package runs a job of `paddleformers-cli train` with our checkpoints.

`launching` is the process that the user starts, `rank` is each process that trains, and `job` is what both know.
`streams` and `passes` let a resume seek in the host's default data.
"""
