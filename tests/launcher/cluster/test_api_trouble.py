"""The wait rides out the API's bad moments. `tests/soak` has a real outage."""

import collections
import time

from messages import API_TROUBLE, WARNING, assert_line, restarting, waiting
from testbed.proxy import EXPIRE, GARBLE
from testbed.servers import until
from testbed.step import GATE
from testbed.web import HANG_UP, LOSE_REPLY

COUNTER = (
    "i=0; until [ -e /kfp-trainjob/pvc/models/go ]; do echo line $i; i=$((i+1)); sleep .05; done"
)


def test_every_kind_of_call_fails_once_and_writes_lose_their_replies(namespace, proxy, step):
    seen = collections.Counter()

    def spoil(call):
        kind = (call.method, call.path.partition("?")[0], "watch=true" in call.path)
        seen[kind] += 1
        if seen[kind] == 1:
            return [429, 500, 503, HANG_UP][len(seen) % 4]
        if seen[kind] == 2 and call.method != "GET":
            return LOSE_REPLY
        return {2: EXPIRE, 3: GARBLE}.get(seen[kind]) if kind[2] else None

    proxy.spoil = spoil
    log = step("echo one; sleep 2; echo two", site={"lease_seconds": 60}).start().finish(0)

    assert [line for line in log.splitlines() if "[node" in line] == [
        "[node 0] one",
        "[node 0] two",
    ]
    assert "Traceback" not in log
    assert len(namespace.jobs_ever()) == 1
    until(lambda: not namespace.leftovers(lease=False), 20)


def test_a_rotated_token_and_cut_streams_lose_no_line_and_repeat_none(namespace, proxy, step):
    namespace.add_secret("binding", {"a": "b"})
    namespace.log_in(proxy.url, boundObjectRef={"kind": "Secret", "name": "binding"})
    old_token = namespace.kubeconfig.read_text()
    running = step(COUNTER, site={"lease_seconds": 60}).start()
    running.expect("line 5\n")
    namespace.log_in(proxy.url)
    assert namespace.kubeconfig.read_text() != old_token
    namespace.api.delete(f"{namespace.core}/secrets/binding")
    time.sleep(11)  # The server remembers a token for 10 s.
    for _ in range(3):
        proxy.cut_streams()
        count = len(running.lines)
        until(lambda count=count: len(running.lines) > count + 5, 20)
    namespace.open_gate()

    numbers = [int(line.split()[-1]) for line in running.finish(0).splitlines() if "] line" in line]
    assert numbers == list(range(len(numbers)))


def test_an_outage_longer_than_the_lease_restarts_the_job(namespace, proxy, step):
    running = step(GATE, site={"lease_seconds": 10}).start()
    running.expect("[node 0] started")
    proxy.spoil = lambda call: HANG_UP
    proxy.cut_streams()
    running.expect(waiting(API_TROUBLE), 10)
    until(lambda: not namespace.jobs(), 30)
    proxy.spoil = lambda call: None

    running.expect(restarting(1, 2, "lease_seconds"))
    running.expect("[node 0] started", times=2)
    assert namespace.jobs()[0]["metadata"]["ownerReferences"]
    namespace.open_gate()
    running.finish(0)


def test_an_account_that_may_not_watch_is_served_by_polling(namespace, step):
    for resource in ("trainjobs", "pods"):
        namespace.revoke(resource, "watch")
    log = step("echo done").start().finish(0)
    assert_line(log, WARNING, "watch", "trainjobs", "pods")
    assert "[node 0] done" in log
