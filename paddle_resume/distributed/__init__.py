"""This package lets the ranks of a job agree, and fail together."""
