"""The TranslateStream protocol: its messages, steps and rules."""
