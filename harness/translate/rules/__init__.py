"""The TranslateStream rules. Each module holds one rule group."""

from harness.core.rules import collect_rules
from harness.translate.rules import (
    audio,
    config,
    end,
    flush,
    hedge,
    lifecycle,
    live,
    ordering,
    profile,
    pts,
    schema,
    speech,
)

RULES = collect_rules(
    *(schema, ordering, config, audio, pts, flush, end, lifecycle),
    *(hedge, live, profile, speech),
)
