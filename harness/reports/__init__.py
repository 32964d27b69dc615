"""Renders results as text, Markdown, HTML and JUnit XML. Reads no engine state."""
