"""Saves a training in the background, saves it when it is stopped, and resumes it."""

import atexit
import contextlib
import datetime
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from kfp_trainjob.contract import checkpoint_manifest, env, events
from kfp_trainjob.contract.errors import Error, UsageError, check_whole
from kfp_trainjob.contract.job_spec import STOPPED_EXIT_CODE, JobSpec
from kfp_trainjob.contract.manifest_details import Details, ResumeState
from kfp_trainjob.contract.util.durations import Interval
from kfp_trainjob.contract.util.formatting import duration
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.trainer.checkpoint import (
    initial_and_final_weights,
    signals,
    stateful,
    training_signature,
)
from kfp_trainjob.trainer.checkpoint.collectives import Collectives
from kfp_trainjob.trainer.checkpoint.series_io import SeriesIO
from kfp_trainjob.trainer.checkpoint.tensors import reader, staging
from kfp_trainjob.trainer.data.resumable_loader import ResumableLoader, position
from kfp_trainjob.trainer.loop.progress_meter import ProgressMeter
from kfp_trainjob.trainer.node import warm_start
from kfp_trainjob.trainer.runtime import data_guard, job_context, provenance

# Agreeing takes about 0.4 ms, so a fast loop does it at every few steps.
_AGREE_SECONDS, _MAX_STEPS_APART = 0.1, 10


class Checkpointer:
    """Keeps a training's state safe. With several ranks, all of them make every call.

    Args:
        uri: A folder, `pvc://` or `s3://` location for its checkpoints. In a job, leave it out.
        state: What to save, by name: models, optimisers, anything else with `state_dict` and
            `load_state_dict`, tensors, generators and dicts. Each rank's RNG is saved too.
        every: How often `step` saves: a number of steps, or a time such as `"5m"`.
        keep: How many checkpoints to keep, beside the best.
        config: What makes this training this one, such as its arguments. A checkpoint with another
            config is not resumed. By default a `ResumableLoader`'s data, with a job's code,
            parameters and variables, or outside a job the optimisers' settings.
        higher_is_better: Of the `score` that is given to `save`. Without it, the saves with the
            highest and the lowest score are both kept.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str] | None = None,
        state: Mapping[str, Any] | None = None,
        *,
        every: int | str | datetime.timedelta | None = None,
        keep: int | None = None,
        config: Mapping[str, Any] | None = None,
        higher_is_better: bool | None = None,
    ) -> None:
        stateful.check(state or {})
        signals.fork_by_default()
        job = self._job = job_context.job()
        if every is None:
            every = job.every if job else JobSpec.checkpoint_every
        if keep is None:
            keep = job.keep if job else JobSpec.keep_checkpoints
        check_whole(keep, "keep", least=1)
        self._every, self._higher_is_better = Interval.read(every, "every"), higher_is_better
        self._items = {**(state or {}), stateful.RANDOM: stateful.Random()}
        self._details = job.details if job else provenance.outside_a_job()
        identity = job.identity if job else None
        if config is not None:
            identity = json.loads(
                json.dumps(
                    dict(config) if isinstance(config, Mapping) else vars(config), default=str
                )
            )
        store = open_store(job_context.location(uri, job))
        # Two groups, since the background's calls would otherwise cross the loop's.
        self._peers, self._writers = Collectives(), Collectives()
        self._archive = SeriesIO(store, self._writers, keep, identity)
        if config is None and self._peers.rank == 0:
            self._archive.setup = training_signature.describe(self._items, in_job=job is not None)
        self._has_resumed = False
        self._stage = staging.StagingBuffers(self._peers.rank, self._peers.size)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._meter: ProgressMeter | None = None
        self._seen: int | None = None  # The last step that the loop reported.
        self._saved: int | None = None  # The last step that is stored, or on its way.
        self._highest = -1  # In this generation.
        self._saved_at = self._agreed_at = time.monotonic()
        self._steps_apart = self._countdown = 1
        self._has_warned = self._is_checked = self._is_closed = False
        atexit.register(self._at_exit)

    def restore(self) -> int | None:
        """Loads the newest checkpoint that verifies, and returns its step. None if there is none.

        Raises an error if there are checkpoints and none verifies, or they are another training's.
        """
        self.wait()
        found = self._archive.newest(self._items)
        if found is None:
            if folder := os.environ.get(env.WARM_START_DIR):
                initial_and_final_weights.warm_start(
                    self._items, Path(folder), is_first=self._peers.rank == 0
                )
            return None
        source, state = found
        for key in list(state):
            stateful.put_back(self._items[key], state.pop(key))
        saved = source.manifest.details
        assert saved.step is not None
        assert saved.resume is not None
        step, saved_by = saved.step, saved.resume.world_size
        self._details = provenance.with_parent(self._details, saved.provenance.parent)
        self._has_resumed = True
        self._saved, self._seen, self._saved_at, self._meter = step, None, time.monotonic(), None
        if self._peers.rank == 0:
            resharded_from = saved_by if saved_by != self._peers.size else 0
            events.emit(events.Resumed(step, source.store.uri, resharded_from))
        return step

    def step(self, step: int, *, loss: Tensor | float | None = None) -> None:
        """Call it after each optimiser step. It saves when `every` says so.

        Once any rank has had SIGTERM or Ctrl-C, it saves, waits, and exits with status 75.
        With a `ResumableLoader` in the state, `loss` makes it log the progress.
        """
        is_first = not self._archive.generation
        self._begin(step, to_ctrl_c=True)
        if is_first:
            self._stage.reserve(self._items)
        if loss is not None:
            self._report(step, loss)
        is_due = bool(self._every.steps) and step % self._every.steps == 0
        self._countdown -= 1
        if self._countdown > 0 and not is_due:
            return
        is_stopping, is_time = self._agree()
        if is_stopping:
            self._stop(step, None)
        if (is_due or is_time) and step != self._saved:
            self._save(step, None)

    def save(self, step: int, *, score: float | None = None) -> None:
        """Copies the state, and stores it in the background. The best `score` is never pruned."""
        self._begin(step, to_ctrl_c=False)
        score = float(score) if score is not None and math.isfinite(score) else None
        if self._agree()[0]:
            self._saved = None  # The caller may have changed the state since.
            self._stop(step, score)
        self._save(step, score)

    def wait(self) -> None:
        """Returns once the last save is committed, or raises why it was not."""
        if self._thread:
            self._thread.join()
            self._thread = None
        if failure := self._failure:
            self._failure = self._saved = None
            raise failure

    def close(self) -> None:
        """Saves the last step if it is not saved, waits, and frees the buffers and the signals.

        A job that writes no weights of its own then gets the model as `model.safetensors`.
        """
        if not self._is_closed:
            self._finish()
            self._leave_weights(best=False)

    def _finish(self) -> None:
        try:
            if self._seen is not None and self._seen != self._saved:
                self._save(self._seen, None)
            self.wait()
            if self._seen is not None and self._agree()[0]:
                self._stop(self._seen, None)
        finally:
            self._release()

    def _leave_weights(self, *, best: bool) -> None:
        if self._job and self._saved is not None and self._peers.rank == 0:
            initial_and_final_weights.leave_weights(
                self._archive.store, self._items, best=best, higher_is_better=self._higher_is_better
            )

    def _annotate(self, facts: Mapping[str, Any]) -> None:
        """What the recipe loop knows and the job does not, for the manifests."""
        self._details = provenance.with_facts(self._details, facts)
        is_first_call = "model" not in facts  # It comes before the restore.
        if is_first_call and facts["data_fingerprint"] is None and self._peers.rank == 0:
            self._archive.setup = training_signature.describe(self._items, in_job=True)
        if self._job:
            found = {data_guard.DATASET: facts["data_fingerprint"]}
            data_guard.check(self._job.folder, self._job.expected_data, found)

    def _true_details(self) -> Details:
        """The job's warm start is no parent of these weights unless something has read it."""
        folder = os.environ.get(env.WARM_START_DIR)
        if self._has_resumed or not folder or warm_start.was_used(Path(folder)):
            return self._details
        return provenance.with_parent(self._details, None)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # The state may be half updated, and the other ranks are elsewhere.
            signals.release(self)

    def _begin(self, step: int, *, to_ctrl_c: bool) -> None:
        if self._is_closed:
            raise UsageError("This Checkpointer is closed.", fix="Make a new one.")
        if type(step) is not int or not 0 <= step < 10**18:
            raise UsageError(f"step is {step!r}.", fix="Give a whole number, 0 or more.")
        self._seen = step
        signals.listen(self, to_ctrl_c=to_ctrl_c)
        if not self._archive.generation:
            staging.check_savable(self._items)  # Now, and not when a preemption needs it.
            self._claim(step)

    def _claim(self, step: int) -> None:
        self._archive.claim(step)
        self._highest = -1

    def _agree(self) -> tuple[bool, bool]:
        """Whether to stop, and whether it is time to save."""
        now, is_busy = time.monotonic(), bool(self._thread and self._thread.is_alive())
        pace = (now - self._agreed_at) / max(self._steps_apart - self._countdown, 1)
        apart = min(int(_AGREE_SECONDS / max(pace, 1e-6)) + 1, _MAX_STEPS_APART)
        is_time = 0 < self._every.seconds <= now - self._saved_at
        flags = signals.received(), is_time, is_busy, self._failure is not None, -apart
        stopping, timed, busy, failed, least = self._peers.largest(*map(int, flags))
        self._countdown = self._steps_apart = -least if self._peers.size > 1 else 1
        self._agreed_at = time.monotonic()
        if failed and not stopping:
            self.wait()
        return bool(stopping), bool(timed and not busy)

    def _save(self, step: int, score: float | None) -> None:
        self.wait()
        began = time.monotonic()
        if not self._is_checked and self._peers.size > 1:
            self._peers.together(lambda: staging.signature(self._items), staging.check_equal)
        self._is_checked = True
        if step <= self._highest:  # Its folder must be new, and count as the newest.
            self._claim(step)
        files: dict[str, Path | memoryview] = {**self._stage.fill(self._items)}
        if self._job and self._job.code and self._peers.rank == 0:
            files[checkpoint_manifest.CODE] = Path(self._job.code)
        modules = [key for key, item in self._items.items() if isinstance(item, nn.Module)]
        details = replace(
            self._true_details(),
            created=checkpoint_manifest.now(),
            step=step,
            score=score,
            higher_is_better=self._higher_is_better,
            direction_known=self._higher_is_better is not None,
            resume=ResumeState(
                version=reader.VERSION, world_size=self._peers.size, modules=modules
            ),
        )
        self._saved, self._highest, self._saved_at = step, step, began
        self._thread = threading.Thread(
            target=self._write, args=[step, files, details], daemon=True
        )
        self._thread.start()

    def _write(self, step: int, files: Mapping[str, Path | memoryview], details: Details) -> None:
        try:
            self._stage.settle()
            self._writers.together(lambda: self._stage.check_finite(step))
            uri = self._archive.write(step, files, details)
        except BaseException as error:
            self._failure = error
            return
        seconds, grace = time.monotonic() - self._saved_at, job_context.grace_seconds()
        if self._peers.rank == 0:
            events.emit(events.Saved(step, seconds, uri))
        if grace is not None and seconds > grace and not self._has_warned:
            self._has_warned = True
            setting = "grace_period" if self._job else "torchrun's --shutdown-timeout"
            self._log(
                logging.WARNING,
                f"That save took longer than the grace period of {duration(grace)}, "
                f"so a preemption would lose the steps since the last one. Raise {setting}.",
            )

    def _stop(self, step: int, score: float | None) -> NoReturn:
        try:
            self.wait()
        except Error as error:
            self._log(logging.WARNING, f"The previous save failed. {error.message}")
        if step != self._saved:
            self._save(step, score)
        self.wait()
        message = f"The training stopped at step {step}, which is saved."
        self._log(logging.INFO, message)
        job_context.record_exit_reason(message=message, evidence="", preempted=True)
        self._release()
        raise SystemExit(STOPPED_EXIT_CODE)

    def _report(self, step: int, loss: Tensor | float) -> None:
        if self._meter is None:
            loaders = (item for item in self._items.values() if isinstance(item, ResumableLoader))
            if (loader := next(loaders, None)) is None or self._peers.rank:
                return
            self._meter = ProgressMeter(loader)  # It has no rate yet.
            if position(loader).batches_left:
                return
        self._meter.add(step, loss)

    def _log(self, level: int, text: str) -> None:
        if self._peers.rank == 0:
            logger.log(level, text)

    def _release(self) -> None:
        self._is_closed = True
        atexit.unregister(self._at_exit)
        signals.release(self)
        self._stage = staging.StagingBuffers(0, 1)
        self._peers.close()
        self._writers.close()

    def _at_exit(self) -> None:
        try:
            self.wait()
        except BaseException as error:
            logger.error(f"The last checkpoint was not saved. {error}")
            # An error in an exit handler leaves the status at 0.
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(1)
        if self._seen not in (None, self._saved):
            self._log(
                logging.WARNING, f"Step {self._seen} is not saved, as close() was not reached."
            )
        self._release()
