"""The hardware and software that a run was measured on."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil
from threadpoolctl import threadpool_info

import fastexp


def get_cpu_name() -> str:
    if platform.system() == "Darwin":
        return (
            subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"]).decode().strip()
        )
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    # Virtual machines give only a brand, and Arm only numbers.
    numbers = ("cpu family", "model", "CPU implementer", "CPU part")
    details = ", ".join(f"{key} {fields[key]}" for key in numbers if key in fields)
    return f"{fields.get('model name', platform.machine())} ({details})"


def get_external_cpu_seconds() -> float:
    """Cumulative CPU seconds of all other processes, including the hypervisor's steal time."""
    system, own = psutil.cpu_times(), os.times()
    busy = system.user + system.nice + system.system + getattr(system, "steal", 0)
    return float(busy - own.user - own.system - own.children_user - own.children_system)


def describe_environment(packages: list[str]) -> dict[str, str]:
    """The CPU, fastexp's back end, and the versions of `packages`."""
    blas = {pool.get("architecture") for pool in threadpool_info()} - {None}
    return {
        "cpu": f"{get_cpu_name()}, {psutil.cpu_count(logical=False)} cores",
        "backend": fastexp.get_backend(),
        "python": platform.python_version(),
        "packages": ", ".join(f"{name} {version(name)}" for name in packages),
        "blas kernels": ", ".join(sorted(blas)) or "unknown",
    }
