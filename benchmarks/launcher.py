"""What a waiting step costs, beside `baselines/polling.py` on the same job: `make bench-launcher`.

Usage: launcher.py [notice] [idle] [flood] [many] [wide]
"""

import contextlib
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import measure
from helpers import Running
from kfp_trainjob.contract.util.processes import descendants
from measure import BASELINES, report
from testbed import kubelet
from testbed.cluster import Cluster
from testbed.images import Images
from testbed.imaginary import Imaginary
from testbed.namespace import Namespace
from testbed.proxy import Proxy
from testbed.servers import until
from testbed.step import GATE, Step

SITE = {"lease_seconds": 300}  # The default, where tests use a short one.
ROUNDS, IDLE_SECONDS, PODS, STEPS, WIDE = 9, 120, 64, 50, 512
LINE = "x" * 99
LINES_A_POD = 10**9 // PODS // (len(LINE) + 1)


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
    command = [sys.executable, BASELINES / "polling.py", space.name, name]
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
    report("Seconds to notice the end", *zip(*delays, strict=True), at_most=1, of="ours")


def idle(cluster: Cluster) -> None:
    proxies = (Proxy(cluster.plane), Proxy(cluster.plane))
    with namespace(cluster) as space, followed(space, GATE, 4, proxies):
        began = time.monotonic()
        time.sleep(IDLE_SECONDS)
        counts = [sum(call.time > began for call in proxy.calls) for proxy in proxies]
    for proxy in proxies:
        proxy.stop()
    rates = ([count * 60 / IDLE_SECONDS] for count in counts)
    report("API calls a minute, 4 idle nodes", *rates, at_most=12, of="ours")


def flood(cluster: Cluster) -> None:
    script = f"{GATE}; yes {LINE} | head -n {LINES_A_POD}"
    with namespace(cluster) as space, followed(space, script, PODS) as (*both, _):
        space.open_gate()
        began, peaks = time.monotonic(), peaks_until_done(both)
        log = both[0].finish(0)
    left_out = sum(int(n.replace(",", "")) for n in re.findall(r"\(([\d,]+) lines? left out", log))
    read = left_out + log.count(LINE)
    print(f"The step read {read:,} of {PODS * LINES_A_POD:,} lines", end=" ")
    print(
        f"and printed {len(log) / 1e6:.0f} MB. Both were done in {time.monotonic() - began:.0f} s."
    )
    report(f"Peak MB, {PODS} pods that print 1 GB", peaks[:1], peaks[1:], at_most=150, of="ours")


def peaks_until_done(both: list[Running]) -> list[float]:
    peaks = [0.0, 0.0]
    while any(each.process.poll() is None for each in both):
        peaks = [max(peak, peak_megabytes(each)) for peak, each in zip(peaks, both, strict=True)]
        time.sleep(0.1)
    return peaks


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


def wide(cluster: Cluster) -> None:
    """The pods, their statuses and their log streams are real, and their processes are not."""
    proxies = (Proxy(cluster.plane), Proxy(cluster.plane))
    with (
        mock.patch.object(kubelet, "Container", Imaginary),
        namespace(cluster) as space,
        followed(space, "", WIDE, proxies) as (*both, _),
    ):
        began = time.monotonic()
        started = [[len(proxy.calls)] for proxy in proxies]
        time.sleep(60)
        idle = [[sum(call.time > began for call in proxy.calls)] for proxy in proxies]
        Imaginary.finish(cluster.kubelet)
        peaks = peaks_until_done(both)
        assert both[0].finish(0).count("] finished") == WIDE
    for proxy in proxies:
        proxy.stop()
    report(f"API calls until {WIDE} nodes run", *started)
    report("API calls in an idle minute", *idle, at_most=12, of="ours")
    report("API calls in all", *([len(proxy.calls)] for proxy in proxies))
    report("Peak MB", peaks[:1], peaks[1:])


def main() -> None:
    os.environ["KUBECONFIG"] = os.devnull
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        cluster = Cluster(folder, Images(folder / "images"))
        try:
            measure.main(notice, idle, flood, many, wide, cluster=cluster)
        finally:
            cluster.stop()


if __name__ == "__main__":
    main()
