"""Compares results, and decides whether a candidate regressed from the baseline."""
