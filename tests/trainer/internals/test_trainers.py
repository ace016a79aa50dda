"""The checks of Lightning's and Transformers' private APIs. tests/trainer/callbacks uses those."""

import pytest
import torch

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.internals import check_version
from messages import WARNING, assert_line, refused


def test_a_lightning_without_the_api_is_refused_before_training():
    import lightning

    from kfp_trainjob.trainer.internals import lightning as internals

    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    internals.check(trainer)
    del trainer.fit_loop._data_fetcher
    with refused(UsageError, lightning.__version__, internals.TESTED):
        internals.check(trainer)


@pytest.mark.filterwarnings("ignore")
def test_a_transformers_whose_save_takes_other_arguments_is_refused_before_training(tmp_path):
    import transformers

    from kfp_trainjob.trainer import TransformersCallback

    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments)
    TransformersCallback(trainer)
    trainer._save_checkpoint = lambda model, trial, folder: None
    with refused(UsageError, transformers.__version__):
        TransformersCallback(trainer)


def test_only_a_later_major_release_is_warned_of(capsys):
    for installed in ("4.57.0", "5.99.0.dev0"):
        check_version("Library", installed, "5.27", has_api=True)
    assert not capsys.readouterr().err
    check_version("Library", "10.0.0", "5.27", has_api=True)
    assert_line(capsys.readouterr().err, WARNING, "10.0.0", "5.27")
