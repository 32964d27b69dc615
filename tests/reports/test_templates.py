"""Static checks of the Jinja templates, whose names mypy does not see."""

import inspect

import pytest
from jinja2 import nodes
from jinja2.runtime import LoopContext

from harness.core import evaluation
from harness.protocol import timeline as marks
from harness.reports import tables
from harness.reports.html import charts, get_environment, timeline
from harness.results import common, comparison, load, profile, statistics

ENVIRONMENT = get_environment()
TEMPLATES = {
    name: ENVIRONMENT.parse(ENVIRONMENT.loader.get_source(ENVIRONMENT, name)[0])
    for name in ENVIRONMENT.list_templates(["html"])
}
MODULES = evaluation, marks, tables, charts, timeline, common, comparison, load, profile, statistics


def list_known_attributes():
    classes = [
        item for module in MODULES for item in vars(module).values() if inspect.isclass(item)
    ]
    names = {name for item in (*classes, str, dict, LoopContext) for name in dir(item)}
    names |= {name for item in classes for name in inspect.get_annotations(item)}
    names |= {macro.name for tree in TEMPLATES.values() for macro in tree.find_all(nodes.Macro)}
    return names | set(vars(tables.Table([], [])))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_attribute_exists(name):
    """Covers the branches that no rendering test reaches."""
    known_attributes = list_known_attributes()
    for node in TEMPLATES[name].find_all(nodes.Getattr):
        module = ENVIRONMENT.globals.get(getattr(node.node, "name", None))
        assert node.attr in (dir(module) if module else known_attributes), f"line {node.lineno}"
