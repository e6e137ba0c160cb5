"""Pure geometry: pieces, coverage, who writes and who reads. No I/O and no Paddle."""
