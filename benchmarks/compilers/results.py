"""Results kept in a file, so that a second run goes on where the first stopped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Results:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._known = json.loads(file.read_text()) if file.exists() else {}

    def get(self, key: str, measure: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = measure()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps(self._known, indent=1))
        return self._known[key]
