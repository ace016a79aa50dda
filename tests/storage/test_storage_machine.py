"""Trainings, exports, promotions, kills and pruning, interleaved at random on one storage."""

import contextlib
import itertools
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from helpers import move_alias, write
from kfp_trainjob.client.cli.main import main
from kfp_trainjob.contract import checkpoint_manifest, env
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.manifest_details import Details, Source
from kfp_trainjob.storage.backends.base import open_store
from kfp_trainjob.storage.backends.folder import FolderStore
from kfp_trainjob.storage.backends.s3 import S3Store
from kfp_trainjob.storage.checkpoints import commit_protocol
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.storage.registry import aliases, holds, promotion
from kfp_trainjob.storage.registry.aliases import Alias
from kfp_trainjob.trainer import Checkpointer
from kfp_trainjob.trainer.node.output.commit_output import OutputCommit
from kfp_trainjob.trainer.runtime import job_context, provenance, warm_start
from kfp_trainjob.trainer.runtime.resume_guard import Identity


class Killed(BaseException):
    pass


class Job:
    """One node of a job, as the bootstrap runs it. Its value tells its saves apart."""

    def __init__(self, spec, scratch):
        self.spec, self.scratch, self.step, self.attempt = spec, scratch, 0, None

    def start(self):
        work, self.value = Path(tempfile.mkdtemp(dir=self.scratch)), torch.zeros(1)
        committer = OutputCommit(self.spec, None, 0, 1)
        output = committer.begin(work)
        with mock.patch.dict(os.environ, {env.OUTPUT_DIR: str(output.path)}):
            parent = warm_start.provide(self.spec, work / "warm-start")
            details = provenance.with_parent(committer.details, parent)
            job_context.JobContext(self.spec.series_uri, 0, 1, Identity(), details, "", "").publish(
                work
            )
            checkpointer = Checkpointer(state={"value": self.value})
            assert (checkpointer.restore() or 0, self.value.item()) == (self.step, self.step)
        self.attempt = committer, output, checkpointer, parent

    def save(self):
        self.step += 1
        self.value.fill_(self.step)
        self.attempt[2].save(self.step)
        self.attempt[2].wait()

    def finish(self):
        committer, output, _, parent = self.attempt
        write(output.path, "model.pt", self.spec.folder)
        committer.finish(parent)
        self.kill()

    def kill(self):
        """Only its threads end. It stores and clears nothing more."""
        if self.attempt:
            self.attempt[1].close(finished=True)
            self.attempt[2]._session.release()
        self.attempt = None


class Machine:
    def __init__(self, uri, seed, scratch):
        self.storage, self.rng, self.scratch = open_store(uri), random.Random(seed), scratch
        self.numbers, self.jobs, self.results, self.exporting = itertools.count(), [], [], []
        self.exports, self.seen = [], set()

    def stored(self, uris):
        there = [uri for uri in uris if commit_protocol.read_manifest(open_store(uri))]
        return self.rng.choice(there) if there else None

    def running(self):
        return self.rng.choice([job for job in self.jobs if job.attempt] or [None])

    def train(self, start=""):
        folder = f"{self.storage.uri}/checkpoints/train-{next(self.numbers)}"
        self.jobs.append(job := Job(JobSpec(folder, command=["x"], warm_start=start), self.scratch))
        if start:  # As the step does, before the job waits in a queue.
            holds.warm_start_of(open_store(folder), start)
        if self.rng.random() < 0.7:
            job.start()
        return True

    def warm_start(self):
        named = [alias.store.uri for alias in aliases.all_in(self.storage)]
        start = self.rng.choice([self.stored(self.results[-4:] + self.exports[-2:]), *named])
        return start and self.train(start)

    def resume(self):
        for job in self.jobs:
            if not job.attempt:
                job.start()
                return True
        return False

    def save(self):
        if job := self.running():
            job.save()
            self.results.append(Committed.open(job.spec.series_uri).store.uri)
        return job

    def finish(self):
        if job := self.running():
            job.finish()
            self.jobs.remove(job)
            self.results.append(job.spec.checkpoint_uri)
        return job

    def begin_export(self):
        if uri := self.stored(self.results[-6:]):
            stack = contextlib.ExitStack()
            source = stack.enter_context(holds.opened(self.storage, uri))
            target = self.storage.under(f"exports/export-{next(self.numbers)}")
            stack.enter_context(holds.held(self.storage, target.uri))
            files = commit_protocol.publish(target, {"model.onnx": memoryview(uri.encode())})
            self.exporting.append((stack, source, target, files))
        return uri

    def end_export(self):
        if not self.exporting:
            return False
        stack, source, target, files = self.exporting.pop(0)
        with stack:
            self.verify(source)
            made_from = Source(uri=source.store.uri, digest=source.manifest.digest)
            details = Details(created=checkpoint_manifest.now(), source=made_from)
            commit_protocol.commit(target, checkpoint_manifest.Manifest("export", files, details))
        self.exports.append(target.uri)
        return True

    def promote(self):
        if uri := self.stored(self.exports[-3:]):
            move_alias(Alias.named(self.storage, self.rng.choice("aaab")), uri)
        return uri

    def rollback(self):
        for alias in aliases.all_in(self.storage):
            if alias.current().previous:
                return promotion.rollback(alias)
        return False

    def kill(self):
        if self.exporting and self.rng.random() < 0.3:
            self.exporting.pop()[0].close()  # Its files stay, and its marks have expired.
            return True
        if job := self.running():
            job.kill()
        return job

    def prune(self):
        age = ["--older-than", "0.001s"] * (self.rng.random() < 0.7)
        before = len(self.storage.walk())
        assert main(["checkpoints", "prune", self.storage.uri, "--keep", "1", *age]) in (0, 2)
        return len(self.storage.walk()) < before

    def kill_a_pruner(self):
        kind, left = type(self.storage), itertools.count(self.rng.randrange(6), -1)
        assert kind in (FolderStore, S3Store)

        def delete(store, name, real=kind.delete):
            if ".marks" not in store.uri and next(left) <= 0:
                raise Killed
            real(store, name)

        try:
            with mock.patch.object(kind, "delete", delete):
                self.prune()
        except Killed:
            return True
        return False

    def verify(self, stored):
        with tempfile.TemporaryDirectory() as scratch:
            stored.verify(Path(scratch))

    def check(self):
        for alias in aliases.all_in(self.storage):
            export = Committed.open(alias.store.uri)
            weights = export.with_weights()
            self.verify(weights)
            assert export.store.read("model.onnx", 999).decode() == weights.store.uri
        for job in self.jobs:
            if job.step:
                self.verify(newest := Committed.open(job.spec.series_uri))
                assert newest.manifest.details.step == job.step
            elif job.spec.warm_start:
                (start,) = holds.warm_starts(open_store(job.spec.folder))
                self.verify(Committed.at(start, None))

    def run(self, steps, *, until_all_done):
        """Pruning depends on the clock, so a seed alone does not settle which actions occur."""
        actions = [self.train, self.warm_start, self.resume, self.finish, self.kill, self.rollback]
        actions += [self.kill_a_pruner, *[self.save] * 4]
        actions += [self.begin_export, self.end_export, self.promote, self.prune] * 2
        names = {action.__name__ for action in actions}
        try:
            for done in range(1000):
                if done >= steps and (self.seen == names or not until_all_done):
                    break
                if (action := self.rng.choice(actions))():
                    self.seen.add(action.__name__)
                    self.check()
            for job in self.jobs:
                job.kill()
                job.start()  # It asserts that the job is where it was.
        finally:
            for job in self.jobs:
                job.kill()
            for stack, *_ in self.exporting:
                stack.close()
        return names - self.seen


@pytest.mark.parametrize(("uri", "seeds"), [("folder", 4), ("minio", 1)], indirect=["uri"])
def test_after_every_step_each_alias_loads_and_each_unfinished_job_resumes(uri, seeds, tmp_path):
    # S3 is much slower, and the order of the actions does not depend on the kind of storage.
    steps = 60 if uri.startswith("s3:") else 120
    for seed in range(seeds):
        machine = Machine(f"{uri}/{seed}", seed, tmp_path)
        is_thorough = seed == 0 and steps == 120
        never_done = machine.run(steps, until_all_done=is_thorough)
        assert not never_done if is_thorough else {"save", "finish"} <= machine.seen
