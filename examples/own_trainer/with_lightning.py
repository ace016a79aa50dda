"""An ordinary Lightning script. Only the callback is new."""

import os

import lightning
import torch

from kfp_trainjob.trainer import LightningCallback


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, xy):
        return (self.layer(xy)[:, 0] - xy.sum(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
trainer = lightning.Trainer(
    max_epochs=10, num_nodes=nodes, callbacks=[LightningCallback()], **quiet
)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.rand(1000, 2), batch_size=10))
trainer.save_checkpoint(os.path.join(os.environ.get("KFP_TRAINJOB_OUTPUT_DIR", "."), "line.ckpt"))
