"""Resolves, starts and connects to the server under test."""
