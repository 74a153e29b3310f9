"""Runs llama-server on a socket file in a test's own folder."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import httpx2

# A random model may write half of a character, which older servers answer with an error.
_PLAIN_ANSWER = {"grammar": 'root ::= "a"+', "temperature": 0}


@contextlib.contextmanager
def serving(file, *options, plain=True):
    """Gives ask(route, **fields), which posts JSON and returns the reply's."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's name
        address, log = Path(folder, "llama.sock"), Path(folder, "log")
        with log.open("w") as output:
            words = ["llama-server", "-m", file, "-t", 1, "--host", address, *options]
            server = subprocess.Popen([str(word) for word in words], stdout=output, stderr=output)
        client = httpx2.Client(
            transport=httpx2.HTTPTransport(uds=str(address)), base_url="http://localhost", timeout=60
        )
        try:
            deadline = time.monotonic() + 60
            while not (address.exists() and _is_ready(client)):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-2000:]
                time.sleep(0.1)
            usual = _PLAIN_ANSWER if plain else {}
            yield lambda route, **fields: client.post(route, json=usual | fields).raise_for_status().json()
        finally:
            server.kill()
            server.wait()


def _is_ready(client):
    with contextlib.suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False
