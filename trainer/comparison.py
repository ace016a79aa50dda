"""Whether two checkpoints hold the same weights."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import records
from kfp_trainjob.contract.log import count
from kfp_trainjob.storage.checkpoints import Committed


def difference(expected: Mapping[str, str], original: Committed | None, new: Committed) -> str:
    """Empty if there is none. `expected` has the digests of the original's files of weights."""
    found = records.results(new.manifest)
    if missing := sorted(expected.keys() ^ found.keys()):
        return f"only one of them has {', '.join(missing[:5])}"
    changed = [name for name in expected if expected[name] != found[name]]
    if not changed:
        return ""
    # A file may hold more than tensors, such as the time or the path that it was saved to.
    if original is not None and all(map(records.may_hold_weights, changed)):
        with tempfile.TemporaryDirectory() as scratch:
            if (said := _by_tensor(changed, original, new, Path(scratch))) is not None:
                return said
    return f"{', '.join(changed[:5])} has other bytes"


def _by_tensor(files: list[str], original: Committed, new: Committed, scratch: Path) -> str | None:
    from kfp_trainjob.trainer import packages

    if packages.missing(["torch", "safetensors"]):
        return None
    from kfp_trainjob.trainer import weights

    total, gaps = 0, []
    for file in files:
        old = weights.tensors_in(original, file, scratch / "original")
        fresh = weights.tensors_in(new, file, scratch / "new")
        if not old or old.keys() != fresh.keys():
            return None
        total += len(old)
        gaps += [gap for key in old if (gap := _gap(old[key], fresh[key])) is not None]
    if not gaps:
        return ""
    how = f"by at most {max(gaps):.3g}" if max(gaps) < math.inf else "some in shape, type or NaN"
    return f"{len(gaps):,} of {count(total, 'tensor')} differ, {how}"


def _gap(old: Any, new: Any) -> float | None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return math.inf
    if ((old == new) | (old.isnan() & new.isnan())).all():
        return None
    return float((old.double() - new.double()).abs().nan_to_num(math.inf, math.inf).max())
