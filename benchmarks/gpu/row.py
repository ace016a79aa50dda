"""The process of one row. Usage: python -m gpu.row ROW DEVICE SIZE FOLDER"""

import importlib
import os
import sys
import time
from pathlib import Path

from gpu.bench import Bench
from gpu.runner import FINDINGS
from gpu.sizes import SIZES

# No further turn is begun that would end later. The rest of the row's limit is a margin.
_TURNS_SECONDS = 6 * 60


def main(row: str, device: str, size: str, folder: str) -> None:
    bench = Bench(device, SIZES[size], Path(folder), time.monotonic() + _TURNS_SECONDS)
    os.chdir(folder)
    importlib.import_module(f"gpu.rows.{row}").run(bench).save(bench.folder / FINDINGS)


if __name__ == "__main__":
    main(*sys.argv[1:])
