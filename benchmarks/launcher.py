"""What a waiting step costs, beside `polling.py` on the same job: `make bench-launcher`.

Usage: launcher.py [notice] [idle] [flood] [many]
"""

import contextlib
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from helpers import Running
from kfp_trainjob.launcher.guard import descendants
from testbed.cluster import Cluster
from testbed.images import Images
from testbed.namespace import Namespace
from testbed.proxy import Proxy
from testbed.servers import until
from testbed.step import GATE, Step

SITE = {"lease_seconds": 300}  # The default, where tests use a short one.
ROUNDS, IDLE_SECONDS, PODS, STEPS = 9, 120, 64, 50
LINE = "x" * 99
LINES_A_POD = 10**9 // PODS // (len(LINE) + 1)


def report(what: str, ours: float, baseline: float, target: float) -> None:
    verdict = "met" if ours <= target else "MISSED"
    figures = f"{ours:.2f}, baseline {baseline:.2f}, ratio {ours / baseline:.2f}"
    print(f"{what}: {figures}; target {target:g} {verdict}", flush=True)


@contextlib.contextmanager
def followed(
    space: Namespace, script: str, nodes: int, proxies: tuple[Proxy, ...] = ()
) -> Iterator[tuple[Running, Running, str]]:
    """Our step, the baseline and the job's name, once both follow every node."""
    for proxy in proxies[:1]:
        space.log_in(proxy.url)
    train = Step(space, script, site=SITE, num_nodes=nodes, keep_job=True)
    ours = train.start()
    name = until(space.jobs)[0]["metadata"]["name"]
    url = proxies[1].url if proxies else None
    kubeconfig = space.api.write_kubeconfig(space.folder / "other", space.token(), space.name, url)
    command = [sys.executable, Path(__file__).with_name("polling.py"), space.name, name]
    baseline = Running(command, space.folder, {"KUBECONFIG": str(kubeconfig)})
    try:
        for each in (ours, baseline):
            each.expect("started", 300, times=nodes)
        yield ours, baseline, name
    finally:
        train.kill()
        baseline.kill()


@contextlib.contextmanager
def namespace(cluster: Cluster) -> Iterator[Namespace]:
    space = Namespace(cluster)
    space.add_claim()
    yield space
    space.delete()


def notice(cluster: Cluster) -> None:
    def noticed_at(running: Running) -> float:
        while not any(line.endswith("succeeded\n") for line in running.lines[-3:]):
            time.sleep(0.002)
        return time.time()

    delays, chance = [], random.Random(0)
    for _ in range(ROUNDS):
        with namespace(cluster) as space, followed(space, GATE, 2) as (*both, name):
            time.sleep(chance.uniform(0, 2))  # Anywhere in the baseline's interval.
            space.open_gate()
            with ThreadPoolExecutor() as pool:
                times = list(pool.map(noticed_at, both))
            delays.append([at - cluster.trainer.finished_at[name] for at in times])
    for word, pick in (("median", statistics.median), ("worst", max)):
        ours, baseline = map(pick, zip(*delays, strict=True))
        report(f"Seconds to notice the end, {word} of {ROUNDS}", ours, baseline, 1)


def idle(cluster: Cluster) -> None:
    proxies = (Proxy(cluster.plane), Proxy(cluster.plane))
    with namespace(cluster) as space, followed(space, GATE, 4, proxies):
        began = time.monotonic()
        time.sleep(IDLE_SECONDS)
        counts = [sum(call.time > began for call in proxy.calls) for proxy in proxies]
    for proxy in proxies:
        proxy.stop()
    report("API calls a minute, 4 idle nodes", *(n * 60 / IDLE_SECONDS for n in counts), 12)


def flood(cluster: Cluster) -> None:
    script = f"{GATE}; yes {LINE} | head -n {LINES_A_POD}"
    with namespace(cluster) as space, followed(space, script, PODS) as (*both, _):
        space.open_gate()
        peaks, began = [0.0, 0.0], time.monotonic()
        while any(each.process.poll() is None for each in both):
            peaks = [
                max(peak, peak_megabytes(each)) for peak, each in zip(peaks, both, strict=True)
            ]
            time.sleep(0.1)
        log = both[0].finish(0)
    left_out = sum(int(n.replace(",", "")) for n in re.findall(r"\(([\d,]+) lines? left out", log))
    read = left_out + log.count(LINE)
    print(f"The step read {read:,} of {PODS * LINES_A_POD:,} lines", end=" ")
    print(
        f"and printed {len(log) / 1e6:.0f} MB. Both were done in {time.monotonic() - began:.0f} s."
    )
    report(f"Peak MB, {PODS} pods that print 1 GB", *peaks, 150)


def peak_megabytes(running: Running) -> float:
    total = 0
    for pid in [running.process.pid, *descendants(running.process.pid)]:
        with contextlib.suppress(OSError, TypeError):
            total += int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return total * 1024 / 1e6


def many(cluster: Cluster) -> None:
    with namespace(cluster) as space:
        train = Step(space, GATE.replace("0.1", "1"), site=SITE)
        try:
            for _ in range(STEPS):
                train.new_task()
                train.start()
            for each in train.started:
                each.expect("[node 0] started", 600)
            at_once = len(space.jobs())
            space.open_gate()
            for each in train.started:
                each.finish(0, 300)
        finally:
            train.kill()
        ended = time.monotonic()
        print(f"{STEPS} steps created {len(space.jobs_ever())} jobs, {at_once} at once.")
        for what, lease in (("Jobs, ConfigMaps and pods", False), ("The leases", True)):
            until(lambda lease=lease: not space.leftovers(lease), 120)
            print(f"{what} were gone {time.monotonic() - ended:.0f} s after the last step.")


def main() -> None:
    parts = {part.__name__: part for part in (notice, idle, flood, many)}
    os.environ["KUBECONFIG"] = os.devnull
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        cluster = Cluster(folder, Images(folder / "images"))
        try:
            for name in sys.argv[1:] or parts:
                parts[name](cluster)
        finally:
            cluster.stop()


if __name__ == "__main__":
    main()
