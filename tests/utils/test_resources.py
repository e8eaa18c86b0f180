import numpy as np
import pytest

import lsscov
from lsscov._utils import resources
from lsscov._utils.threads import get_thread_count

# A limit on an ancestor group applies too.
CGROUP_FILES = {
    "0::/job/step\n": {
        "job/memory.max": "200000000",
        "job/step/memory.max": "max",
        "job/cpu.max": "100000 100000",
        "job/step/cpu.max": "max 100000",
    },
    "4:memory:/job/step\n3:cpu,cpuacct:/job\n1:name=systemd:/\n": {
        "memory/job/memory.limit_in_bytes": "200000000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("membership", CGROUP_FILES, ids=["v2", "v1"])
def test_cgroup_limits_apply(tmp_path, monkeypatch, membership):
    for name, text in (CGROUP_FILES[membership] | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 61)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    resources.get_cpu_limit.cache_clear()
    assert get_thread_count(None) == 1
    with pytest.raises(ValueError, match=r"needs 0\.4 GB .* limited to 0\.2 GB"):
        lsscov.estimate(np.zeros((3, 5000)))
