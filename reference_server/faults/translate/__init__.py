"""TranslateStream faults, in one module per rule group, and legal variants."""
