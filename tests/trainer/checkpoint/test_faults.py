"""One of each fault. `make soak` runs 200."""

import pytest

from testbed import faults


@pytest.mark.process
@pytest.mark.parametrize("fault", faults.ON_FOLDER)
def test_on_a_folder(fault, tmp_path):
    assert faults.run(fault, 1000, tmp_path) in (2, 3)


@pytest.mark.parametrize("fault", ["kill", "flip", "full", "503", "dropped"])
def test_on_s3(fault, tmp_path, minio):
    assert faults.run(fault, 1000, tmp_path, minio) in (2, 3)
