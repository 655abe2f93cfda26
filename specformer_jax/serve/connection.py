"""A connection that is cut when its client neither reads nor asks.

uvicorn has no such limit, and only its protocol class can reach the socket.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

SECONDS_BETWEEN_CHECKS = 10


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check_progress(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check_progress(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        awaits_request = self.cycle is None or self.cycle.response_complete
        now = self.cycle, awaits_request, unsent
        if (unsent or awaits_request) and now == before:
            self.transport.abort()  # Closing would wait for the client to read.
        else:
            self._next_check = self.loop.call_later(
                SECONDS_BETWEEN_CHECKS, self._check_progress, now
            )
