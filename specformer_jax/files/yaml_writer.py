"""YAML that `yaml_text.py` reads back unchanged."""

import re
from collections.abc import Mapping

import yaml


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """PyYAML would leave `1e5` bare, which is a number to us, and folds rare line breaks."""
        is_plain = text.isprintable() and not re.match(r"[-+]?[\d.]", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(values: Mapping[str, object]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
