import math

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from specformer_jax.models import memory
from specformer_jax.platform import machine
from specformer_jax.platform.cgroup import cpu_quota, memory_left

DOCKER_V2 = {
    "cpu.max": "250000 100000\n",
    "memory.max": "1000\n",
    "memory.current": "900\n",
    "memory.stat": "anon 500\nfile 400\nshmem 100\ninactive_file 200\nactive_file 100\n",
}
SLURM_V2 = {
    "job/cpu.max": "400000 100000\n",
    "job/memory.max": "1000\n",
    "job/memory.current": "300\n",
    "job/step/cpu.max": "max 100000\n",
    "job/step/memory.max": "max\n",
    "job/step/memory.current": "100\n",
}
DOCKER_V1 = {
    "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "900\n",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\ntotal_active_file 25\n",
}
UNLIMITED_V1 = {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores", "room"),
    [
        ("0::/\n", DOCKER_V2, 2.5, 400),
        ("0::/job/step\n", SLURM_V2, 4, 700),
        ("4:memory:/docker/a:b\n2:cpu,cpuacct:/docker/a:b\n0::/\n", DOCKER_V1, 0.5, 175),
        ("1:cpu:/\n", UNLIMITED_V1, math.inf, math.inf),
        (None, {}, math.inf, math.inf),
    ],
    ids=["v2", "a parent's limit", "v1", "no limit", "not Linux"],
)
def test_the_limits_are_read(tmp_path, groups, files, cores, room):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cpu_quota(tmp_path), memory_left(tmp_path)) == (cores, room)


@pytest.mark.parametrize(
    ("quota", "wish", "threads"), [(2.5, "", 2), (0.5, "", 1), (math.inf, "", 48), (2, "6", 6)]
)
def test_threads_keep_within_the_quota(quota, wish, threads, monkeypatch):
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 48)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", wish)
    assert machine.thread_count() == threads


def test_cpu_devices_share_what_the_container_has_left(monkeypatch):
    monkeypatch.setattr(memory, "memory_left", lambda: 1000)
    assert memory.free_bytes(Mesh(np.array(jax.devices("cpu")[:2]), "data")) == 500
