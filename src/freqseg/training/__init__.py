"""The training loop and its components. They take objects, not configuration."""
