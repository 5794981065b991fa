import errno
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import QUIET, ROOT, SHORT, SMALL, convnet, evaluate, on_epoch_end, read

from advsieve import Guard, InputError
from advsieve.adaptive.plan import Adaptive, Effort
from advsieve.adaptive.study import StudyPlan
from advsieve.attacks.budget import Budget
from advsieve.loops.runtime import Runtime
from advsieve.loops.store import Store, fingerprint
from advsieve.pipeline.judge import judge_adaptive
from advsieve.training.fit import train
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Recipe

CHEAP = ["dataset=mnist5k", "detector=shuffle", "detector.shuffles=3", *QUIET, *SHORT]


def start(*arguments, **variables):
    environment = (
        os.environ
        | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        | variables
    )
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


def alone(folder, project, *arguments):
    """The rows of one process, with a cache of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return evaluate(folder, *CHEAP, f"guard={project / 'trained/guard'}", *arguments)[1]


def torchrun(rank, port):
    """The guide's line, with one process a node."""
    line = re.search(r"^torchrun (.*) evaluate.py", (ROOT / "docs/guide.md").read_text(), re.MULTILINE)[1]
    for placeholder, value in {"RANK": rank, "HOST": "127.0.0.1", "29500": port, "node=4": "node=1"}.items():
        line = line.replace(placeholder, str(value))
    return ("-m", "torch.distributed.run", *shlex.split(line)), {}


def slurm(rank, port):
    """What srun gives each task."""
    task = {"PROCID": rank, "NODEID": rank, "LOCALID": "0", "NODELIST": "127.0.0.1"}
    job = {"NTASKS": "2", "NNODES": "2", "NTASKS_PER_NODE": "1", "JOB_ID": "7", "JOB_NAME": "evaluate"}
    return (), {f"SLURM_{name}": value for name, value in (task | job).items()} | {"MASTER_PORT": str(port)}


@pytest.mark.parametrize("launcher", [torchrun, slurm])
def test_two_nodes_with_their_own_caches_give_the_rows_of_one_process(project, tmp_path, launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Two shards and a bit, so that Lightning repeats one to even the processes out.
    size = ["limit=670"] if launcher is torchrun else ["limit=3", "suite.attacks.adaptive.effort.study=1"]
    arguments = [*CHEAP, *size, "trainer.num_nodes=2", f"guard={project / 'trained/guard'}"]
    nodes = []
    for rank in "01":
        prefix, variables = launcher(rank, port)
        command = *prefix, ROOT / "evaluate.py", *arguments, f"output_dir={tmp_path / rank}"
        nodes.append(start(*command, XDG_CACHE_HOME=str(tmp_path / rank), **variables))
    assert ["Report:" in finish(node) for node in nodes] == [True, False]
    assert not (tmp_path / "1/images.csv").exists()
    metrics, rows = read(tmp_path / "0")
    assert rows == alone(tmp_path / "one", project, *size)
    assert metrics["attacks"] == read(tmp_path / "one")[0]["attacks"]


def test_a_sweep_on_two_processes_with_fewer_images_than_those(project, tmp_path):
    sweep = [
        "--multirun",
        *CHEAP,
        "logger=wandb",
        "limit=1,7",
        "seed=4",
        "trainer.devices=2",
        f"output_dir={tmp_path}",
    ]
    assert finish(start(ROOT / "evaluate.py", *sweep)).count("Report:") == 2
    for job, limit in (("0", 1), ("1", 7)):
        rows = read(tmp_path / job)[1]
        assert len(rows) == 7 * limit and rows == alone(tmp_path / "one", project, f"limit={limit}", "seed=4")
    runs = list(tmp_path.glob("[01]/wandb/offline-run-*/*.wandb"))
    assert len({run.name for run in runs}) == len(runs) == 2


def test_a_dead_rank_ends_the_job_and_the_same_command_finishes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = (
        ROOT / "train.py",
        *QUIET,
        *SMALL,
        "trainer.devices=2",
        "trainer.progress=true",
        "dataset.calibration=100",
    )
    job = start(*command, XDG_CACHE_HOME=str(tmp_path))
    while job.poll() is None and not any(tmp_path.glob("advsieve/stages/epochs/*.safetensors")):
        time.sleep(0.02)
    for child in psutil.Process(job.pid).children():
        child.send_signal(signal.SIGKILL)
    output = job.communicate(timeout=120)[0]
    assert job.returncode != 0 and ("terminated" in output or "Another process" in output), output

    output = finish(start(*command, XDG_CACHE_HOME=str(tmp_path)))
    assert "Going on with the classifier network after epoch" in output and output.count("Guard:") == 1
    (record,) = tmp_path.glob("outputs/train/mnist5k/*/training.json")
    assert json.loads(record.read_text())["accuracy"]["value"] > 0.85


def test_two_runs_at_once_on_one_cache_give_the_guard_of_one_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = (
        ROOT / "train.py",
        *QUIET,
        *SMALL[:2],
        "dataset.calibration=100",
        "detector=nss",
    )
    twins = [start(*command, "output_dir=shared", XDG_CACHE_HOME=str(tmp_path / "both")) for _ in range(2)]
    for each in twins:
        finish(each)
    finish(start(*command, "output_dir=alone", XDG_CACHE_HOME=str(tmp_path / "own")))
    shared, lone = (Guard.load(f"{name}/guard") for name in ("shared", "alone"))
    assert (fingerprint(shared), shared.threshold) == (fingerprint(lone), lone.threshold)
    both, own = (
        {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        for folder in (tmp_path / name / "advsieve/stages" for name in ("both", "own"))
    )
    assert both == own and len(own) > 5


def test_an_interrupted_audit_redoes_only_the_check_that_it_was_on(
    digit_guard, digits, tmp_path, monkeypatch
):
    attack = Adaptive(Budget("linf", 0.2), Effort(("joint",), steps=3, study=2))
    runtime, run, started = Runtime("cpu", progress=False, store=Store(tmp_path)), StudyPlan.run, []

    def audit(runtime):
        judged = judge_adaptive(runtime, "audit", attack, digit_guard, digits[0][:4], digits[1][:4])[0]
        return judged.review.plain()

    def die_in_the_fourth(plan, trial, device):
        started.append(trial)
        if len(started) == 4:
            raise RuntimeError("killed")
        return run(plan, trial, device)

    unbroken = audit(replace(runtime, store=Store(None)))
    monkeypatch.setattr(StudyPlan, "run", die_in_the_fourth)
    with pytest.raises(RuntimeError, match="killed"):
        audit(runtime)
    assert audit(runtime) == unbroken
    assert started[3] == started[4] and len(started) == len(set(started)) + 1 > 8


def test_resumed_training_gives_the_same_weights(digit_splits, tmp_path):
    data, epochs = digit_splits.train.load(256)[1:], []

    def weights(runtime):
        network = convnet((4, 8))
        train(runtime, ClassifierModule(network, Recipe(4, 32, 0.1, one_cycle=True, shift=2)), data, data)
        return fingerprint(network)

    def die_in_the_third(epoch):
        epochs.append(epoch)
        if epochs == [1, 2, 3]:
            raise RuntimeError("killed")

    unbroken = Runtime("cpu", precision="32-true", progress=False)
    broken = replace(unbroken, store=Store(tmp_path), options=on_epoch_end(die_in_the_third))
    with pytest.raises(RuntimeError, match="killed"):
        weights(broken)
    assert weights(broken) == weights(unbroken) and epochs == [1, 2, 3, 3, 4]
    assert not any((tmp_path / "epochs").iterdir())


def test_a_trained_classifier_serves_as_a_companion(digit_splits, tmp_path):
    data, epochs = digit_splits.train.load(64)[1:], []
    runtime = Runtime("cpu", progress=False, store=Store(tmp_path), options=on_epoch_end(epochs.append))
    networks = {name: convnet((4, 8)) for name in ("classifier", "companion")}
    for name, network in networks.items():
        train(runtime, ClassifierModule(network, Recipe(1, 32, 0.1), name), data, data)
    assert epochs == [1] and len({*map(fingerprint, networks.values())}) == 1


@pytest.mark.parametrize("writes", [0, 1])
def test_a_full_disk_leaves_the_last_good_guard(
    digit_guard, fused_guard, digits, tmp_path, monkeypatch, writes
):
    digit_guard.save(tmp_path)
    room = iter(range(writes))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        fused_guard.save(tmp_path)
    assert np.array_equal(Guard.load(tmp_path)(digits[0][:4]).score, digit_guard(digits[0][:4]).score)
    assert not any(tmp_path.glob(".*"))


def test_edited_code_of_the_users_misses_the_cache(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "edited_net.py").write_text("import torch\nclass Net(torch.nn.Identity): pass\n")
    network = __import__("edited_net").Net()
    before = fingerprint(network)
    source.write_text(source.read_text() + "Net.forward = lambda self, images: -images\n")
    edited = fingerprint(network)
    network.temperature = 2
    assert len({before, edited, fingerprint(network)}) == 3


@pytest.mark.parametrize(
    ("sent", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signals_stop_a_stage_as_they_would_any_program(digit_splits, sent, raised):
    data, network = digit_splits.train.load(64)[1:], convnet((4, 8))
    runtime = Runtime(
        "cpu", precision="32-true", progress=False, options=on_epoch_end(lambda _: signal.raise_signal(sent))
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised) as stopped:
        train(runtime, ClassifierModule(network, Recipe(3, 32, 0.1)), data, data)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert getattr(stopped.value, "code", 143) == 143


def test_one_slurm_task_starts_its_own_processes_and_a_mismatch_is_refused(project, tmp_path, monkeypatch):
    variables = slurm("0", 0)[1] | {"SLURM_NTASKS": "1", "SLURM_NNODES": "1"}
    variables.pop("MASTER_PORT")
    Path("ranks.py").write_text(
        "import pathlib, pytorch_lightning as pl\n"
        "class Note(pl.Callback):\n"
        "    def on_test_start(self, trainer, _):\n"
        f"        pathlib.Path({str(tmp_path)!r}, f'rank{{trainer.global_rank}}').touch()\n"
    )
    arguments = (
        *CHEAP,
        "limit=3",
        "trainer.devices=2",
        "+callbacks.note._target_=ranks.Note",
        f"output_dir={tmp_path}",
    )
    finish(start(ROOT / "evaluate.py", *arguments, **variables))
    assert len(list(tmp_path.glob("rank?"))) == 2 and read(tmp_path)[0]["clean"]["n"] == 3
    for name, value in (variables | {"SLURM_NTASKS": "3"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="3 tasks for 2 processes"):
        Runtime("cpu", lambda: {"devices": 2}).processes  # noqa: B018


def test_a_fit_inside_a_slurm_job_works_alone_and_leaves_its_checkpoint_alone(
    digit_net, digits, tmp_path, monkeypatch
):
    def fitted():
        return Guard.fit(
            digit_net, digits[0][:40], digits[1][:40], 0.3, 0.1, detector="margin", progress=False
        )

    wanted = fitted()
    monkeypatch.chdir(tmp_path)
    Path("hpc_ckpt_1.ckpt").write_text("another network's")
    for name, value in (slurm("2", 1)[1] | {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4"}).items():
        monkeypatch.setenv(name, value)
    assert fingerprint(fitted()) == fingerprint(wanted)
