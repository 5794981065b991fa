"""The evaluation loop: a function over shards of rows, spread over the devices by Lightning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader

from advsieve.classify import device_of
from advsieve.loops.runtime import Runtime
from advsieve.store import Tensors, fingerprint

_SHARD_PIXELS = 2**18


def map_shards(
    runtime: Runtime,
    title: str,
    work: Callable[..., Tensors],
    network: nn.Module,
    columns: Sequence[Tensor],
    cache: tuple[str, Any] | None = None,
) -> Tensors:
    """Join `work(*rows)` over shards of the columns, the first of which holds images.

    Every process gets every row once, in order, on the CPU. `network` is on the device meanwhile.
    `cache` names a stage, and all but the network and rows that affects the result.
    """
    rows = max(1, _SHARD_PIXELS // (columns[0].shape[-2] * columns[0].shape[-1]))
    shards = list(zip(*(column.split(rows) for column in columns), strict=True))
    cache = None if runtime.store.folder is None else cache
    stage, settings = (cache[0], fingerprint(network, cache[1])) if cache else ("", "")

    def run(index: int, device: torch.device) -> Tensors:
        key = fingerprint(settings, shards[index]) if cache else ""
        if cache and (stored := runtime.store.get(stage, key)):
            return stored
        result = {name: t.cpu() for name, t in work(*(part.to(device) for part in shards[index])).items()}
        if cache:
            runtime.store.put(stage, key, result)
        return result

    loop, home = _ShardLoop(network, run), device_of(network, torch.device("cpu"))
    steps = -(-len(shards) // runtime.processes)
    # Attacks need gradients, which inference mode would rule out.
    with runtime.trainer(title, steps, inference_mode=False) as trainer:
        # Its own generator, as a loader would otherwise draw from the caller's random stream.
        loader: Any = DataLoader(range(len(shards)), batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]
        trainer.test(loop, loader, verbose=False)
    network.to(home)
    return {
        name: torch.cat([loop.results[index][name] for index in range(len(shards))])
        for name in loop.results[0]
    }


class _ShardLoop(LightningModule):
    def __init__(self, network: nn.Module, run: Callable[[int, torch.device], Tensors]) -> None:
        super().__init__()
        self.network, self.run = network, run
        # By shard, so that those Lightning repeats to even out the processes count once.
        self.results: dict[int, Tensors] = {}

    def test_step(self, index: int) -> None:
        self.results[index] = self.run(index, self.device)

    def on_test_epoch_end(self) -> None:
        if self.trainer.world_size > 1:
            gathered: list[dict[int, Tensors]] = [{}] * self.trainer.world_size
            distributed.all_gather_object(gathered, self.results)
            self.results = {index: result for share in gathered for index, result in share.items()}
