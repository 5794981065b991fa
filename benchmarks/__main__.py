"""Run the benchmarks, print Markdown tables, and keep the rows as JSON."""

import argparse
import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from advsieve.cli.main import keep_freed_memory
from benchmarks import attacking, denoising, features, interfaces, results, searching
from benchmarks.measure import Row


def markdown(rows: list[Row]) -> str:
    def text(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return (
            f"{value:,.0f}" if value >= 100 else f"{value:.2f}" if value >= 1 or value < 0 else f"{value:.3f}"
        )

    columns = list(dict.fromkeys(column for row in rows for column in row))
    return results.markdown(columns, [[text(row.get(column, "")) for column in columns] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="see docs/benchmarks.md; by default the quick ones")
    parser.add_argument(
        "--guard", type=Path, help="needed for interfaces, scale and loop; a CIFAR-10 one for search"
    )
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--images", type=int, default=256, help="for search")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("outputs/bench"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()

    usual = {
        "package": denoising.against_package,
        "search": partial(
            searching.searching, options.guard, options.data_dir, options.images, options.device
        ),
        "floor": denoising.floor,
        "gradient": denoising.gradient,
        "largest": denoising.largest,
        "nss": features.features,
        "convolutions": attacking.convolutions,
        "art": attacking.against_art,
    }
    if find_spec("vapoursynth"):
        usual["vapoursynth"] = denoising.against_vapoursynth
        usual["trade-off"] = partial(denoising.trade_off, options.output / "trade-off.png")
    available = usual | {
        "gpu": denoising.on_gpu,
    }
    if options.guard:
        available["interfaces"] = partial(interfaces.interfaces, options.guard)
        available["scale"] = partial(interfaces.scale, options.guard)
        available["loop"] = partial(interfaces.against_art_loop, options.guard, options.device)
    if unknown := set(options.names) - set(available):
        parser.error(f"cannot run {', '.join(unknown)}; choose from {', '.join(available)}")

    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for name in options.names or usual:
        rows = list(available[name]())
        (options.output / f"{name}.json").write_text(json.dumps(rows, indent=1))
        print(f"\n## {name}\n\n{markdown(rows)}", flush=True)


if __name__ == "__main__":
    main()
