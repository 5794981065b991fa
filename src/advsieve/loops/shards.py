"""The evaluation loop: a function over jobs, or over shards of rows, spread over the devices by Lightning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader

from advsieve.loops.runtime import Runtime
from advsieve.loops.store import Tensors, fingerprint
from advsieve.ops.devices import eval_mode, full_precision, placed

# A GPU needs more work at once. The size must not depend on the model of GPU, as all processes cut alike.
_SHARD_PIXELS = {"cpu": 2**18, "cuda": 2**20}


def shard_rows(runtime: Runtime, height: int, width: int) -> int:
    return max(1, _SHARD_PIXELS.get(runtime.device.type, _SHARD_PIXELS["cpu"]) // (height * width))


def from_first_process[Found](runtime: Runtime, look: Callable[[], Found]) -> Found:
    """What the first process finds, as in its store. Unless all agree, some would wait for ever."""
    if runtime.processes == 1:
        return look()
    return _spread(runtime, "", nn.Identity(), lambda index, _: None if index else look(), runtime.processes)[
        0
    ]


def map_images(
    runtime: Runtime,
    title: str,
    work: Callable[[Tensor], Tensor],
    network: nn.Module,
    images: Tensor,
    cache: tuple[str, Any] | None = None,
) -> Tensor:
    return map_shards(runtime, title, lambda shard: {"rows": work(shard)}, network, (images,), cache)["rows"]


def map_shards(
    runtime: Runtime,
    title: str,
    work: Callable[..., Tensors],
    network: nn.Module,
    columns: Sequence[Tensor],
    cache: tuple[str, Any] | None = None,
) -> Tensors:
    """Join `work(*rows)` over shards of the columns, the first of which holds images."""
    rows = shard_rows(runtime, *columns[0].shape[-2:])
    shards = list(zip(*(column.split(rows) for column in columns), strict=True))
    results = map_jobs(
        runtime,
        title,
        lambda shard, device: work(*(part.to(device) for part in shard)),
        network,
        shards,
        cache,
    )
    return {name: torch.cat([each[name] for each in results]) for name in results[0]}


def map_jobs[Job](
    runtime: Runtime,
    title: str,
    work: Callable[[Job, torch.device], Tensors],
    network: nn.Module,
    jobs: Sequence[Job],
    cache: tuple[str, Any] | None = None,
) -> list[Tensors]:
    """Every process gets each job's result once, in order, on the CPU. `network` is on the device meanwhile.

    `cache` names a stage, and all but the network and the job that affects the result.
    """
    cache = None if runtime.store.folder is None else cache
    stage, settings = (cache[0], fingerprint(network, cache[1])) if cache else ("", "")

    def run(index: int, device: torch.device) -> Tensors:
        key = fingerprint(settings, jobs[index]) if cache else ""
        if cache and (stored := runtime.store.get(stage, key)):
            return stored
        # A network that is random by itself then draws the same numbers in every layout.
        with torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
            torch.default_generator.manual_seed(runtime.seed + index)
            if device.type == "cuda":
                torch.cuda.manual_seed(runtime.seed + index)
            result = {name: t.cpu() for name, t in work(jobs[index], device).items()}
        if cache:
            runtime.store.put(stage, key, result)
        return result

    results = _spread(runtime, title, network, run, len(jobs))
    return [results[index] for index in range(len(jobs))]


def _spread(
    runtime: Runtime, title: str, network: nn.Module, run: Callable[[int, torch.device], Any], count: int
) -> dict[int, Any]:
    loop = _ShardLoop(network, run)
    # Its own generator, as a loader would otherwise draw from the caller's random stream.
    loader: Any = DataLoader(range(count), batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]
    with placed(None, network), eval_mode(network), runtime.running(runtime.loop, title):
        runtime.loop.test(loop, loader, verbose=False)
    # The trainer keeps the loop, which must not keep the images.
    results, loop.results = loop.results, {}
    del loop.run, loop.network
    return results


class _ShardLoop(LightningModule):
    def __init__(self, network: nn.Module, run: Callable[[int, torch.device], Tensors]) -> None:
        super().__init__()
        self.network, self.run = network, run
        # By shard, so that those Lightning repeats to even out the processes count once.
        self.results: dict[int, Tensors] = {}

    def on_test_model_eval(self) -> None:
        """`eval_mode` has set the mode, and also serves a network that has no `eval()`."""

    def test_step(self, index: int) -> None:
        with full_precision():
            self.results[index] = self.run(index, self.trainer.strategy.root_device)

    def on_test_epoch_end(self) -> None:
        if self.trainer.world_size > 1:
            gathered: list[dict[int, Tensors]] = [{}] * self.trainer.world_size
            distributed.all_gather_object(gathered, self.results)
            self.results = {index: result for share in gathered for index, result in share.items()}
