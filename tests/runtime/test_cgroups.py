"""The default thread count follows the CPU quota of cgroup v1 and v2."""

import os

import pytest

from fastexp._cpu_limit import count_usable_cpus
from support.requirements import linux_only


def create_cgroup_v1_files(directory, quota):
    return {
        f"{directory}/cpu.cfs_quota_us": f"{quota}\n",
        f"{directory}/cpu.cfs_period_us": "100000\n",
    }


@linux_only
@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        pytest.param("0::/", {"cpu.max": "400000 100000\n"}, 4, id="v2"),
        pytest.param("0::/", {"cpu.max": "max 100000\n"}, 8, id="v2 unlimited"),
        pytest.param("0::/", {"cpu.max": "1600000 100000\n"}, 8, id="above the affinity"),
        pytest.param("0::/", {"cpu.max": "250000 100000\n"}, 2, id="a fraction"),
        pytest.param("0::/", {"cpu.max": "5000 100000\n"}, 1, id="under one CPU"),
        pytest.param("0::/a/b", {"a/cpu.max": "3 1", "a/b/cpu.max": "6 1"}, 3, id="v2 parent"),
        pytest.param("0::/a/b:c", {"a/cpu.max": "6 1", "a/b:c/cpu.max": "3 1"}, 3, id="v2 own"),
        pytest.param("3:cpu,cpuacct:/a\n0::/", create_cgroup_v1_files("cpu/a", 400000), 4, id="v1"),
        pytest.param(
            "3:cpu,cpuacct:/a",
            create_cgroup_v1_files("cpu,cpuacct/a", 400000),
            4,
            id="v1 without the link",
        ),
        pytest.param(
            "3:cpu:/docker/1f", create_cgroup_v1_files("cpu", 400000), 4, id="v1 container"
        ),
        pytest.param(
            "3:cpu:/docker/1f/a",
            create_cgroup_v1_files("cpu/a", 300000),
            3,
            id="v1 container's sub-group",
        ),
        pytest.param("3:cpu:/", create_cgroup_v1_files("cpu", -1), 8, id="v1 unlimited"),
        pytest.param(
            "4:cpuset:/a\n3:cpu:/",
            create_cgroup_v1_files("cpu/a", 100000),
            8,
            id="another controller",
        ),
        pytest.param("nonsense\n0::/", {"cpu.max": "4 0"}, 8, id="malformed"),
        pytest.param(None, {}, 8, id="no cgroups"),
    ],
)
def test_quota_on_eight_cores(cgroup, files, expected, tmp_path, monkeypatch):
    assert count_cpus_in_tree(tmp_path, monkeypatch, files, cgroup=cgroup) == expected


@linux_only
@pytest.mark.parametrize(
    ("cgroup", "mount", "files"),
    [
        (
            "3:cpu:/docker/1f/a",
            "/docker/1f {}/c - cgroup x rw,cpu",
            create_cgroup_v1_files("c/a", 300000),
        ),
        (
            "3:cpu:/docker/1f/a",
            "/docker/1f {}/c - cgroup x rw,cpu",
            create_cgroup_v1_files("c", 300000),
        ),
        (
            "3:cpu:/a b/c",
            r"/a\040b {}/c\040d - cgroup x rw,cpuacct,cpu",
            create_cgroup_v1_files("c d/c", 300000),
        ),
        (
            "3:cpu:/a/b",
            "/ {}/cpu - cgroup x rw,cpu",
            create_cgroup_v1_files("cpu/a/b", 300000) | create_cgroup_v1_files("cpu/b", 100000),
        ),
        ("0::/a/b", "/a {}/unified - cgroup2 x rw", {"unified/b/cpu.max": "3 1"}),
    ],
)
def test_quota_is_found_through_mountinfo(cgroup, mount, files, tmp_path, monkeypatch):
    line = mount.format("/sys/fs/cgroup").replace(" - ", " rw shared:1 - ")
    mountinfo = f"1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup x rw,cpuset\n2 0 0:2 {line}\n"
    assert count_cpus_in_tree(tmp_path, monkeypatch, files, cgroup=cgroup, mountinfo=mountinfo) == 3


def count_cpus_in_tree(root, monkeypatch, cgroup_files, **proc_files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    tree |= {f"proc/self/{name}": text for name, text in proc_files.items() if text}
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    return count_usable_cpus(str(root))
