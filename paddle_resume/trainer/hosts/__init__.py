"""One adapter for each host. The rest of the package asks through `trainer.host`."""
