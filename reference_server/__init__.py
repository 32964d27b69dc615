"""The reference TranslateStream server."""
