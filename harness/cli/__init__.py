"""The command line: parses the arguments into a config, and calls a command."""
