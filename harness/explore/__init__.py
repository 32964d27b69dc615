"""Runs generated streams, and shrinks one that violates a rule to a minimal scenario."""
