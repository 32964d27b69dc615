"""Conformance and load tests for streaming speech servers."""
