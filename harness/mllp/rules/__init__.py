"""The MLLP-TTP rules. Each module holds one rule group."""

from harness.core.rules import collect_rules
from harness.mllp.rules import auth, nodes, quota, schema, speech, systems, tokens, transcribe

RULES = collect_rules(schema, auth, systems, transcribe, tokens, quota, nodes, speech)
