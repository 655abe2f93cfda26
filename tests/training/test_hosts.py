import jax
import pytest

from specformer_jax import SpecformerError
from specformer_jax.training import hosts
from tests.support.stand_in_hosts import run_on_hosts, two_hosts

JOINED = """
import jax
from specformer_jax.platform.machine import remember_compilations
from specformer_jax.training.hosts import join_other_hosts, texts_of_all_hosts

join_other_hosts()
remember_compilations()
print(texts_of_all_hosts("é" * jax.process_index()), jax.config.jax_compilation_cache_dir)
"""
IMPATIENT = """
import resource
from specformer_jax.training import hosts

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
hosts.JOINING_SECONDS = 2
hosts.join_other_hosts()
"""


@pytest.mark.parametrize("variables", [{"SPECFORMER_DISTRIBUTED": "1"}, None])
def test_hosts_wait_long_for_one_another_however_they_are_named(variables, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    for name, value in (variables or two_hosts() | {"JAX_PROCESS_ID": "1"}).items():
        monkeypatch.setenv(name, value)
    hosts.join_other_hosts()
    assert [options["initialization_timeout"] for options in calls] == [3000]


def test_half_named_hosts_are_refused(monkeypatch):
    monkeypatch.setenv("SPECFORMER_DISTRIBUTED", "1")
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    monkeypatch.delenv("JAX_COORDINATOR_ADDRESS", raising=False)
    with pytest.raises(SpecformerError, match="JAX_COORDINATOR_ADDRESS=HOST:PORT"):
        hosts.join_other_hosts()


@pytest.mark.slow
def test_that_wait_is_the_one_that_jax_keeps_to():
    """With JAX's own five minutes, this would time out."""
    [(code, _)] = run_on_hosts(IMPATIENT, hosts=[0])
    assert code != 0


def test_joined_hosts_share_texts_and_keep_no_compilation_cache():
    last_lines = [(code, output.splitlines()[-1]) for code, output in run_on_hosts(JOINED)]
    assert last_lines == [(0, "['', 'é'] None")] * 2
