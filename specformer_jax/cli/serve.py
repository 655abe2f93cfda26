"""`specformer serve`."""

import ipaddress
from typing import Annotated

import typer

from specformer_jax.cli.flags import ModelFlags, flag, with_flag_groups
from specformer_jax.cli.streaming import COMPILING
from specformer_jax.cli.terminal import explain_wait, say
from specformer_jax.errors import SpecformerError
from specformer_jax.serve import is_installed


@with_flag_groups
def serve(
    model_flags: ModelFlags,
    host: Annotated[str, flag("ADDRESS", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, flag("N", "0 takes any free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, flag("KEY", "What clients must send.", envvar="SPECFORMER_API_KEY")
    ] = None,
    max_queue: Annotated[int, flag("N", "Rows that may wait. More get a 429.", min=0)] = 2048,
    reasoning: Annotated[
        bool, typer.Option("--reasoning", help="Move thinking from content to reasoning_content.")
    ] = False,
) -> None:
    """Serve the model to any OpenAI client."""
    if not is_installed():
        raise SpecformerError("Serving needs an extra. Run: pip install 'specformer-jax[serve]'")
    if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
        raise SpecformerError("The API key must be ASCII text with no spaces, and not empty.")
    from specformer_jax.serve.engine_thread import EngineThread
    from specformer_jax.serve.server import Server, allow_connections, bind

    with bind(host, port) as listener:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            say("Warning: anyone who can reach this machine can use the model. Set --api-key.")
        engine = model_flags.load()
        with explain_wait(COMPILING):
            thread = EngineThread(engine, max_queue)
        allow_connections(thread.rows + max_queue)
        Server(thread, listener, api_key, reasoning).run()
