"""A template that prints the date, and a midnight that comes on demand."""

import contextlib
import os
import time
from unittest import mock

from tests.support.checkpoints import CHATML

DATED = "{{ strftime_now('%d %b %Y') }}" + CHATML
# They are 26 hours apart, so their dates never agree.
TODAY, TOMORROW = "WEST+12", "EAST-14"


@contextlib.contextmanager
def on(day):
    try:
        with mock.patch.dict(os.environ, TZ=day):
            time.tzset()
            yield
    finally:
        time.tzset()
