import sys

import pytest

import nbtools as nb
from nbtools.base import memory

GROUPS = {
    "version 2": (
        "0::/jobs/mine",
        {
            "jobs/mine": {"memory.max": "max", "memory.current": "1", "memory.stat": ""},
            "jobs": {"memory.max": "900000000", "memory.current": "800000000", "memory.stat": "inactive_file 50000000"},
        },
    ),
    "version 1, in a container": (
        "5:cpu,cpuacct:/docker/one\n4:memory:/docker/one",
        {"memory": {"memory.limit_in_bytes": "200000000", "memory.usage_in_bytes": "50000000", "memory.stat": ""}},
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="Control groups are Linux's.")
@pytest.mark.parametrize("case", GROUPS)
def test_a_containers_limit_counts(case, tmp_path, monkeypatch):
    own, groups = GROUPS[case]
    (tmp_path / "own").write_text(own)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    memory.check_memory(140e6, "This", "Pass less.")
    with pytest.raises(nb.Error, match=r"This needs about 160.0 MB of memory, and 150.0 MB is free"):
        memory.check_memory(160e6, "This", "Pass less.")
