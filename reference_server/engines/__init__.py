"""Implementations of the Recogniser and Translator interfaces."""
