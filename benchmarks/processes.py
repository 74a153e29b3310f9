"""Runs a command, and measures its time, memory and disk space from outside."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil


def _bytes(status: str, field: str) -> int:
    words = status.partition(field)[2].split()
    return 1024 * int(words[0]) if words else 0


def _disk_bytes(folder: Path, pid: int) -> int:
    """Counts the files under `folder`, with those that the process holds open there without a name."""
    paths = [Path(root, name) for root, _, names in os.walk(folder) for name in names]
    files = [path for path in paths if not path.is_symlink()]
    files += [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.readlink().is_relative_to(folder)]
    return sum({status.st_ino: 512 * status.st_blocks for status in map(Path.stat, files)}.values())


def _anonymous_bytes(pid: int) -> int:
    """Includes the process's children. A page that several of them share counts once."""
    family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    if len(family) == 1:
        return _bytes(Path(f"/proc/{pid}/status").read_text(), "RssAnon:")
    return sum(_bytes(Path(f"/proc/{member}/smaps_rollup").read_text(), "Pss_Anon:") for member in family)


def run(command: list[object], log: Path, watched: Path | None = None, **environment: str) -> dict[str, float]:
    """Anonymous memory leaves out mapped files, which the system can drop at any time. Linux only.

    `disk_bytes` is the most that the folder `watched` held.
    """
    start = time.perf_counter()
    anonymous = disk = 0
    peak = 0  # from /proc, since a child's ru_maxrss starts at its parent's
    with log.open("w") as output:
        process = subprocess.Popen(map(str, command), stdout=output, stderr=output, env=os.environ | environment)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(OSError, psutil.Error):  # files and children come and go
            peak = max(peak, _bytes(Path(f"/proc/{process.pid}/status").read_text(), "VmHWM:"))
            anonymous = max(anonymous, _anonymous_bytes(process.pid))
            if watched:
                disk = max(disk, _disk_bytes(watched, process.pid))
        time.sleep(0.2)
    _, code, usage = ended
    if code:
        raise SystemExit(f"{command[:3]} failed; see {log}")
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": peak,
        "anonymous_bytes": anonymous,
        "written_bytes": 512 * usage.ru_oublock,
        "disk_bytes": disk,
    }
