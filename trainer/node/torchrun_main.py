"""torchrun, with the job's grace period for its ranks in every release of torch."""

import os
from typing import Any

from kfp_trainjob.contract.util.subprocesses import importing


def main() -> None:
    with importing():
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.api import PContext

    stock, grace = PContext.close, int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])

    def close(self: PContext, death_sig: Any = None, timeout: int = 0, **rest: Any) -> None:
        """torch 2.6 always gives 30 s, and 2.14 still does before an elastic job's next round."""
        stock(self, death_sig, grace, **rest)

    PContext.close = close  # type: ignore[method-assign]
    run.main()


if __name__ == "__main__":
    main()
