import json
from dataclasses import dataclass

import pytest

from specformer_jax.errors import SpecformerError
from specformer_jax.files.versioned import Format


@dataclass(frozen=True)
class Trip:
    stops: tuple[str, ...]
    minutes: int


def upgrade(values, version):
    if version < 2:
        values["minutes"] = 60 * values.pop("hours")
    return {"stops": []} | values


TRIP = Format(Trip, 2, upgrade, remedy="Plan it again.")


def test_a_record_is_written_with_its_version_and_read_back(tmp_path):
    TRIP.write(file := tmp_path / "trip.json", trip := Trip(("Köln",), 5))
    assert json.loads(file.read_text()) == {"format_version": 2, "stops": ["Köln"], "minutes": 5}
    assert TRIP.read(file) == trip


@pytest.mark.parametrize(
    "stored",
    [{"hours": 2}, {"format_version": 1, "hours": 2}, {"format_version": 2, "minutes": 120}],
)
def test_every_earlier_layout_is_upgraded(stored):
    assert TRIP.loads(json.dumps(stored), "The trip") == Trip((), 120)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 3, "legs": 1}', "format version 3, .* up to 2. Upgrade"),
        ('{"format_version": 0}', "'format_version' should be"),
        ('{"format_version": [2]}', "'format_version' should be"),
        ('{"format_version": 2}', r"damaged \('minutes': Field required\)\. Plan it again"),
        ('{"format_version": 1}', "not laid out as version 1"),
        ('{"format_ver', "cut short"),
        (b"\xff{", "cut short"),
        ("[1]", "not a JSON object"),
    ],
)
def test_a_record_that_cannot_be_read_is_named_with_the_cause(text, message):
    with pytest.raises(SpecformerError, match=f"^The trip.*{message}"):
        TRIP.loads(text, "The trip")
