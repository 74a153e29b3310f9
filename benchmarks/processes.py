"""Runs a command, and measures its time and memory from outside."""

import os
import subprocess
import time
from pathlib import Path


def _bytes(status: str, field: str) -> int:
    words = status.partition(field)[2].split()
    return 1024 * int(words[0]) if words else 0


def run(command: list[object], log: Path, **environment: str) -> dict[str, float]:
    """Anonymous memory leaves out mapped files, which the system can drop at any time. Linux only."""
    start, anonymous = time.perf_counter(), 0
    peak = 0  # from /proc, since a child's ru_maxrss starts at its parent's
    with log.open("w") as output:
        process = subprocess.Popen(map(str, command), stdout=output, stderr=output, env=os.environ | environment)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        anonymous, peak = max(anonymous, _bytes(status, "RssAnon:")), max(peak, _bytes(status, "VmHWM:"))
        time.sleep(0.1)
    _, code, usage = ended
    if code:
        raise SystemExit(f"{command[:3]} failed; see {log}")
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": peak,
        "anonymous_bytes": anonymous,
        "written_bytes": 512 * usage.ru_oublock,
    }
