"""Per-language-pair settings and their stores."""
