"""The arguments of each command. Implementations are imported on use, so `--help` does not load torch."""
