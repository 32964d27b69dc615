"""The protos, fixtures and scenarios shared by the harness and the reference server."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# In a wheel the directories are inside this package; in a checkout they are its siblings.
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent

PROTOS = _ROOT / "protos"
FIXTURES = _ROOT / "fixtures"
SCENARIOS = _ROOT / "scenarios"
