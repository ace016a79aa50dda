"""What the callbacks resume, with the real libraries in this process."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from kfp_trainjob.contract.errors import UsageError
from messages import refused


class Killed(Exception):
    pass


def fit_lightning(folder, seen, stop=None, rate=0.1, data=range(5)):
    import lightning

    from kfp_trainjob.trainer import LightningCallback

    callback = LightningCallback(folder)

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, rows):
            seen.extend(rows.tolist())
            return self.layer(torch.ones(1)).sum()

        def on_train_batch_end(self, *_):
            if self.global_step == stop:
                callback._checkpoints._session.save(stop)
                raise Killed

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=rate)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[callback], **quiet)
    try:
        trainer.fit(Line(), DataLoader(data, sampler=DistributedSampler(data, 1, 0)))
    finally:
        callback._checkpoints.close()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [2, 5, 8, 10])
def test_lightning_trains_on_each_batch_once_across_a_resume(stop, tmp_path):
    sampler, expected, seen = DistributedSampler(range(5), 1, 0), [], []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += sampler
    with pytest.raises(Killed):
        fit_lightning(tmp_path, seen, stop)
    fit_lightning(tmp_path, seen)
    assert seen == expected


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_no_other_training(tmp_path):
    with pytest.raises(Killed):
        fit_lightning(tmp_path, [], stop=2)
    with refused(UsageError, "lr", 0.1, 0.2):
        fit_lightning(tmp_path, [], rate=0.2)
    with refused(UsageError, "train_dataloader"):
        fit_lightning(tmp_path, [], data=range(1, 6))


@pytest.mark.filterwarnings("ignore")
def test_transformers_resumes_no_other_training(tmp_path):
    import transformers

    from kfp_trainjob.trainer import TransformersCallback

    class Line(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    class Saving(transformers.TrainerCallback):
        def __init__(self, ours):
            self.ours = ours

        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)
            if state.global_step == 2:
                self.ours._checkpoints._session.save(2)

    def fit(rate=0.1, shift=0):
        given = {"learning_rate": rate, "max_steps": 3, "use_cpu": True, "report_to": []}
        args = transformers.TrainingArguments(str(tmp_path / "out"), **given)
        data = [{"x": torch.ones(1) * (row + shift)} for row in range(40)]
        trainer = transformers.Trainer(Line(1, 1), args, train_dataset=data)
        trainer.add_callback(ours := TransformersCallback(trainer, tmp_path / "series"))
        trainer.add_callback(Saving(ours))
        try:
            trainer.train()
        finally:
            ours._checkpoints.close()

    steps = []
    fit()
    with refused(UsageError, "learning_rate", 0.1, 0.2):
        fit(rate=0.2)
    with refused(UsageError, "train_dataset"):
        fit(shift=1)
    fit()
    assert steps == [1, 2, 3, 3]
