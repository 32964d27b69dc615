"""The MLLP-TTP streaming API: its messages, steps and rules."""
