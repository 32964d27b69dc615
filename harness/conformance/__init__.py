"""Runs scenarios against a target and gives a verdict."""
