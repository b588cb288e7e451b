"""Writes data as YAML that a person can read and edit, and that `load_yaml` reads back the same."""

from typing import Any

import yaml

LINE_WIDTH = 110
MAX_ONE_LINE_CHARACTERS = (
    85  # A list or mapping that is no longer than this, in Python's form, gets one line.
)


class _ReadableDumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Write text of several lines as a block, unless only quotes would keep it exactly as it is."""
        style = None
        if not data.replace("\n", "").isprintable() or ("\n" in data and data != data.strip()):
            style = '"'
        elif "\n" in data:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_data(self, data: Any) -> yaml.Node:
        node = super().represent_data(data)
        if isinstance(node, yaml.CollectionNode):
            node.flow_style = len(repr(data)) <= MAX_ONE_LINE_CHARACTERS
        return node

    def serialize(self, node: yaml.Node) -> None:
        if isinstance(node, yaml.CollectionNode):
            node.flow_style = False  # More keys or items may follow the document's own.
        super().serialize(node)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_ReadableDumper.add_representer(str, _ReadableDumper.represent_str)


def readable_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_ReadableDumper, allow_unicode=True, sort_keys=False, width=LINE_WIDTH)
