"""The commands. Each takes a frozen config and returns a result."""
