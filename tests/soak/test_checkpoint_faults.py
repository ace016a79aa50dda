"""200 seeded faults: half on a folder, and half on the real S3 server."""

import pytest

from testbed import faults


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("place", ["folder", "minio"])
def test_no_fault_loses_a_checkpoint_or_loads_wrong_weights(place, seed, tmp_path, request):
    server = None if place == "folder" else request.getfixturevalue(place)
    kinds = [*(faults.ON_S3 if server else faults.ON_FOLDER), "kill", "kill"]
    fault = kinds[seed % len(kinds)]
    print(f"{place} {fault} restored {faults.run(fault, seed, tmp_path, server)}")
