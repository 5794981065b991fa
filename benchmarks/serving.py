"""The service of docs/serve.py, beside the same service with no guard.

python -m benchmarks.serving PHOTOS --guard DIR
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx

from advsieve.report.tables import Table, Value
from benchmarks.measure import timed
from benchmarks.results import ROOT, write_tables

_START = """
import sys, uvicorn, serve
from advsieve.adaptive.traits import unguarded
if sys.argv[2] == "bare":
    serve.guard = unguarded(serve.guard.classifier, serve.guard.preprocessing)
uvicorn.run(serve.app, fd=int(sys.argv[1]), log_level="error")
"""


@contextmanager
def service(guard: Path, bare: bool = False) -> Iterator[httpx.Client]:
    """A client of it, on a free port of this machine."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-B", "-c", _START, str(listener.fileno()), "bare" * bare]
        environment, port = os.environ | {"GUARD": str(guard.resolve())}, listener.getsockname()[1]
        server = subprocess.Popen(command, cwd=ROOT / "docs", env=environment, pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            yield client
    finally:
        server.terminate()
        server.wait()


def post(client: httpx.Client, picture: bytes) -> httpx.Response:
    return client.post("/classify", content=picture).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("--guard", type=Path, required=True)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("outputs/bench/tables.json"))
    options, rows = parser.parse_args(), []
    paths = sorted(each for each in options.photos.rglob("*") if each.suffix.lower() in (".jpg", ".jpeg"))
    pictures = [each.read_bytes() for each in paths[: options.count]]
    for name in ("bare", "guarded"):
        with service(options.guard, name == "bare") as client, ThreadPoolExecutor(4) as clients:
            post(client, pictures[0])
            times = [1e3 * timed(partial(post, client, each))[0] for each in pictures]
            whole = timed(lambda: [*clients.map(partial(post, client), pictures)])[0]
        spread = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        rows.append([name, *(Value(each, ".0f") for each in spread), Value(len(pictures) / whole, ".1f")])
    columns = ["service", "median ms, one client", "95th percentile", "pictures a second, four clients"]
    write_tables(
        "serving", [Table("serving", f"{len(pictures)} clean JPEG photos", columns, rows)], options.output
    )


if __name__ == "__main__":
    main()
