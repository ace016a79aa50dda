"""The private APIs of torch, NumPy and Python that we use still do what we rely on."""

import inspect
import multiprocessing
import signal
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.multiprocessing.api import PContext, SubprocessContext
from torch.distributed.launcher.api import LaunchConfig

from kfp_trainjob.trainer.internals import torch as internals
from kfp_trainjob.trainer.internals.multiprocessing import fork_by_default
from kfp_trainjob.trainer.internals.numpy import global_random_state
from kfp_trainjob.trainer.node.supervisor import TORCHRUN_GOT_SIGNAL
from messages import WARNING, assert_line


@pytest.mark.parametrize("patched", [False, True])
def test_after_one_rank_fails_the_others_get_the_grace_period_only_with_the_patch(
    patched, monkeypatch, tmp_path
):
    timeouts, close = [], SubprocessContext._close

    def recording(self, death_sig, timeout):
        timeouts.append(timeout)
        close(self, death_sig, timeout)

    monkeypatch.setattr(SubprocessContext, "_close", recording)
    monkeypatch.setattr(PContext, "close", PContext.close)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # torch would install its handlers.
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "77")
    if patched:
        internals.patch_grace_period(77)
    commands = {0: ("-c", "exit 1"), 1: ("-c", "exec sleep 60")}
    logs = DefaultLogsSpecs(str(tmp_path))
    assert start_processes("ranks", "sh", commands, {0: {}, 1: {}}, logs).wait(period=0.01).failures
    assert set(timeouts) == {77 if patched else internals.TORCHRUN_GRACE_SECONDS}


def test_torchrun_is_patched_only_where_it_would_ignore_the_grace_period(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "77")
    reads_variable = getattr(LaunchConfig(1, 1, 1), "shutdown_timeout", None) == 77
    assert reads_variable or torch.__version__ < "2.14"
    assert internals.needs_grace_patch(77, is_elastic=False, has_one_rank=True) != reads_variable
    assert internals.needs_grace_patch(77, is_elastic=False, has_one_rank=False)
    assert internals.needs_grace_patch(77, is_elastic=True, has_one_rank=True)
    assert not internals.needs_grace_patch(30, is_elastic=True, has_one_rank=False)


def test_a_close_with_other_arguments_is_left_alone_with_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(PContext, "close", changed := lambda self, deadline: None)
    internals.patch_grace_period(77)
    assert PContext.close is changed
    assert_line(capsys.readouterr().err, WARNING, torch.__version__, "grace_period")


def test_torchrun_still_logs_a_signal_in_the_words_that_the_node_looks_for():
    assert TORCHRUN_GOT_SIGNAL in inspect.getsource(SimpleElasticAgent.run)


def test_a_compiled_module_is_unwrapped_and_its_keys_are_the_plain_ones():
    internals.preload_dynamo()
    layer = nn.Linear(1, 1)
    inner = nn.Sequential(torch.compile(layer, backend="eager"))
    outer = torch.compile(inner, backend="eager")
    assert internals.inside_compiled(outer) is inner
    assert internals.inside_compiled(inner) is None
    assert list(map(internals.uncompiled_key, outer.state_dict())) == ["0.weight", "0.bias"]
    assert internals.is_module_state_dict(layer.state_dict())
    assert not internals.is_module_state_dict(dict(layer.state_dict()))


@pytest.mark.parametrize(("unscales", "gradient"), [(True, 8), (False, 1)])
def test_the_scaler_leaves_unscaling_to_an_optimiser_that_says_it_does_that(unscales, gradient):
    weight, seen = nn.Parameter(torch.ones(())), []
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer.step = lambda: seen.append(weight.grad.item())
    internals.set_unscales_gradients(optimizer, unscales)
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    assert seen == [gradient]


def test_nested_containers_are_mapped():
    nested = {"a": (1, "x"), "b": [2]}
    assert internals.tree_leaves(nested) == [1, "x", 2]
    assert internals.tree_map_only(int, str, nested) == {"a": ("1", "x"), "b": ["2"]}
    assert internals.tree_map(max, {"a": [1, 4]}, {"a": [3, 2]}) == {"a": [3, 4]}


def test_numpys_global_state_is_the_one_behind_its_functions():
    state, bit_generator = global_random_state(numpy.random)
    assert state is numpy.random.get_state.__self__
    assert bit_generator is numpy.random.get_bit_generator()


@pytest.mark.skipif(sys.platform != "linux", reason="the default is changed only on Linux")
def test_fork_becomes_the_default_and_the_script_can_still_choose(monkeypatch):
    context = multiprocessing.context.DefaultContext(multiprocessing.get_context("forkserver"))
    monkeypatch.setattr(multiprocessing.context, "_default_context", context)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 14))
        fork_by_default()
    assert context.get_start_method(allow_none=True) is None
    assert context.get_start_method() == "fork"
