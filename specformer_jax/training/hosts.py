"""Several hosts in one run."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from specformer_jax.errors import SpecformerError

log = logging.getLogger(__name__)

# How long a host waits for the others to start, and to stop. The hosts of a fresh slice boot,
# install and download at their own pace, and XLA's coordinator allows them an hour at most.
JOINING_SECONDS, LEAVING_SECONDS = 50 * 60, 60


def join_other_hosts() -> None:
    """If SPECFORMER_DISTRIBUTED=1. Cloud TPU needs no more; elsewhere JAX_* name the hosts."""
    if os.environ.get("SPECFORMER_DISTRIBUTED") != "1" or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    hosts = _named_hosts() if "JAX_NUM_PROCESSES" in os.environ else {}
    log.info("Waiting for the other hosts, for up to %d minutes.", JOINING_SECONDS // 60)
    jax.distributed.initialize(
        **hosts, initialization_timeout=JOINING_SECONDS, shutdown_timeout_seconds=LEAVING_SECONDS
    )


def _named_hosts() -> dict[str, Any]:
    address, count, index = (
        os.environ.get(f"JAX_{name}", "")
        for name in ("COORDINATOR_ADDRESS", "NUM_PROCESSES", "PROCESS_ID")
    )
    if not (":" in address and count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise SpecformerError(
            "Several hosts need JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES and a "
            f"JAX_PROCESS_ID from 0 to one less. They are {address!r}, {count!r} and {index!r}."
        )
    return {
        "coordinator_address": address,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
    }


def largest_of_all_hosts(number: int) -> int:
    """Every host must ask at the same point."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def texts_of_all_hosts(text: str) -> list[str]:
    """In the hosts' order. Every host must ask at the same point."""
    if jax.process_count() == 1:
        return [text]
    data = np.frombuffer(text.encode(), np.uint8)
    padded = np.pad(data, (0, largest_of_all_hosts(len(data)) + 1 - len(data)))
    return [
        row.tobytes().rstrip(b"\0").decode() for row in multihost_utils.process_allgather(padded)
    ]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Where one host meets an error inside, all stop, and none is left waiting for it."""
    try:
        yield
    except SpecformerError:
        largest_of_all_hosts(jax.process_index())
        raise
    if (failed := largest_of_all_hosts(-1)) >= 0:
        raise SpecformerError(f"Host {failed} has stopped. Its log says why.")
