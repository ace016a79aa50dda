import os

import pytest
import torch

from helpers import ROOT
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.trainer import recipe
from messages import assert_line
from testbed import pictures


def test_a_pretrained_resnet_learns_a_messy_folder_in_s3(real_data, minio, run, tmp_path):
    os.environ.update(minio.env)
    folder, store = pictures.write(real_data, tmp_path / "own", 150), open_store(minio.new_uri())
    for path in filter(os.path.isfile, folder.rglob("*")):
        store.upload(str(path.relative_to(folder)), path)
    outputs, log = run(ROOT / "examples/own_images.py", data=store.uri, image_size=64)

    assert outputs["Output"] > 0.9
    assert log.count("Fetching 451 files") == 1
    assert_line(log, "1 image", "bag/broken.jpg")
    assert "Exported onnx-int8: reloaded, its accuracy is" in log
    (exported,) = tmp_path.glob("*/exports/*")
    assert (exported / "model.int8.onnx").stat().st_size < 0.3 * 44e6


@pytest.mark.parametrize("arch", ["", "mobilenet_v3_small", "googlenet", "timm/resnet10t"])
def test_any_architecture_takes_a_named_set(arch, small_data):
    params = {"data": "MNIST", "data_dir": str(small_data), "image_size": 64, "pretrained": False}
    plan = recipe.build("images", {**params, "arch": arch})
    inputs, _ = next(iter(torch.utils.data.DataLoader(plan.validation_data(), 2)))
    assert plan.model().train()(inputs).shape == (2, 10)
    assert len(plan.train_data()) + len(plan.validation_data()) == 3000
