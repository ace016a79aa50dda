"""The public `Checkpointer`. `checkpoint/session.py` does its work."""

import datetime
import json
import os
from collections.abc import Mapping

from torch import Tensor

from kfp_trainjob.trainer.checkpoint.session import CheckpointSession
from kfp_trainjob.trainer.runtime.resume_guard import Identity


class Checkpointer:
    """Saves and restores a training's state. With several ranks, all of them make every call.

    Args:
        uri: A folder, `pvc://` or `s3://` location for its checkpoints. In a job, leave it out.
        state: What to save, by name: models, optimisers, anything else with `state_dict` and
            `load_state_dict`, tensors, generators and dicts. Each rank's RNG is saved too.
        every: How often `step` saves: a number of steps, or a time such as `"5m"`.
        keep: How many checkpoints to keep, beside the best.
        config: The settings that identify this training, such as its arguments. A checkpoint with
            another config is not resumed. The default is a `ResumableLoader`'s data, together with
            a job's code, parameters and variables, or outside a job the optimisers' settings.
        higher_is_better: Whether a higher `score` in `save` is better. Without it, the saves with
            the highest and the lowest score are both kept.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str] | None = None,
        state: Mapping[str, object] | None = None,
        *,
        every: int | str | datetime.timedelta | None = None,
        keep: int | None = None,
        config: Mapping[str, object] | None = None,
        higher_is_better: bool | None = None,
    ) -> None:
        identity = None
        if config is not None:
            values = dict(config) if isinstance(config, Mapping) else vars(config)
            identity = Identity.from_json(json.loads(json.dumps(values, default=str)))
        self._session = CheckpointSession(
            uri,
            state or {},
            every=every,
            keep=keep,
            identity=identity,
            higher_is_better=higher_is_better,
        )

    def restore(self) -> int | None:
        """Load the newest checkpoint that verifies, and return its step, or None if there is none.

        This raises an error if the checkpoints belong to another training, or if none verifies.
        """
        return self._session.restore()

    def step(self, step: int, *, loss: Tensor | float | None = None) -> None:
        """Call this after each optimiser step. It saves as often as `every` says.

        Once any rank has had SIGTERM or Ctrl-C, it saves, waits, and exits with status 75.
        With a `ResumableLoader` in the state, `loss` makes it log the progress.
        """
        self._session.step(step, loss)

    def save(self, step: int, *, score: float | None = None) -> None:
        """Copy the state, and store it in the background. The best `score` is never pruned."""
        self._session.save(step, score)

    def wait(self) -> None:
        """Return once the last save is committed, or raise the error that prevented that."""
        self._session.wait()

    def close(self) -> None:
        """Save the last step unless it is saved, wait, and free the buffers and the signals.

        A job that writes no weights of its own then gets the model as `model.safetensors`.
        """
        if not self._session.is_closed:
            self._session.finish()
            self._session.write_final_weights(best=False)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # The state may be half updated, and the other ranks may not be here to save.
            self._session.release_signals()
