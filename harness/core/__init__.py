"""Scripts, events and rules: no socket, no clock and no protocol by name."""
