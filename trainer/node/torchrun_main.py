"""Runs torchrun so that its ranks get the job's grace period, in every release of torch."""

import os

from kfp_trainjob.contract import env
from kfp_trainjob.contract.util.subprocesses import importing


def main() -> None:
    with importing():
        from torch.distributed import run

        from kfp_trainjob.trainer.internals import torch as internals

    grace = int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
    has_one_rank = os.environ.get("PET_NPROC_PER_NODE", "1") == "1"
    is_elastic = env.NODE in os.environ
    if internals.needs_grace_patch(grace, is_elastic=is_elastic, has_one_rank=has_one_rank):
        internals.patch_grace_period(grace)
    run.main()


if __name__ == "__main__":
    main()
