"""One long run that is killed, signalled, damaged and resized at random. `make soak` runs it."""
