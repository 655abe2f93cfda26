"""Two hosts, as processes that meet on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path


def two_hosts():
    """The variables that both share. Each also needs its JAX_PROCESS_ID."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    return {
        "SPECFORMER_DISTRIBUTED": "1",
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
        "JAX_PLATFORMS": "cpu",
    }


def run_on_hosts(program, hosts=(0, 1), **variables):
    """Each host's exit code and output. `hosts` are those of the two that start at all."""
    environment = os.environ | two_hosts() | variables
    with contextlib.ExitStack() as stack:
        processes = []
        for host in hosts:
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                cwd=Path(__file__).parents[2],
                env=environment | {"JAX_PROCESS_ID": str(host)},
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    return [(process.returncode, out) for process, out in zip(processes, outputs, strict=True)]
