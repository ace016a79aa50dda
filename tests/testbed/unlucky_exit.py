"""A finished script whose exit has the timing that makes gloo abort, as it does now and then."""

import atexit
import ctypes
import os
import sys

sleep_holding_the_gil = ctypes.PyDLL(None).usleep


def last_collective():
    global count
    # On one core and with the lowest priority, gloo's thread is the last to let go of the tensor.
    core = {min(os.sched_getaffinity(0))}
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, core)
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(0.3)
    count = torch.ones(1)
    torch.distributed.all_reduce(count)
    sleep_holding_the_gil(200_000)


atexit.register(last_collective)  # Before torch's own handlers, so that it runs after them.

import torch  # noqa: E402

torch.distributed.init_process_group("gloo")
with open(os.path.join(os.environ["KFP_TRAINJOB_OUTPUT_DIR"], "ranks"), "w") as file:
    file.write(str(torch.distributed.get_world_size()))
