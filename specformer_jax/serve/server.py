"""The socket and the life of the server."""

import logging
import resource
import signal
import socket
from types import FrameType

import uvicorn

from specformer_jax.errors import SpecformerError
from specformer_jax.serve.engine_thread import EngineThread
from specformer_jax.serve.routes import make_app

log = logging.getLogger(__name__)

# For the model's files, and for connections that are refused or idle.
SPARE_DESCRIPTORS = 2048


def bind(host: str, port: int) -> socket.socket:
    """Claims the address before the model loads. Connections are refused until `Server` runs."""
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(options)  # IPv4, if the name has both.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def allow_connections(count: int) -> None:
    """Each takes a file descriptor, and many systems start a process with 1,024 or fewer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + SPARE_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Server(uvicorn.Server):
    def __init__(
        self,
        thread: EngineThread,
        listener: socket.socket,
        api_key: str | None,
        moves_thinking: bool = False,
    ) -> None:
        # No access log: a URL can hold a user's text.
        app = make_app(thread, api_key, moves_thinking)
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, ws="none")
        super().__init__(config)
        self._thread, self._listener = thread, listener
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        try:
            listener.listen()
        except OSError as error:
            raise _cannot_listen(host, port, error) from None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._thread.running():
            await super().serve([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        rows, length = self._thread.rows, self._thread.max_length
        log.info("Serving %s/v1: %d rows at once, of up to %d tokens.", self.url, rows, length)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping once the requests in flight are done. Ctrl-C stops now.")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: an orderly stop is a success."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to save.


def _cannot_listen(host: str, port: int, error: Exception) -> SpecformerError:
    reason = getattr(error, "strerror", None) or "it is not a host name"
    return SpecformerError(
        f"Cannot listen on {host}, port {port}: {reason.lower()}. Give another --host or --port."
    )
