"""Draw docs/choice.png from the kept results: python -m benchmarks.choice"""

import json

from matplotlib.figure import Figure

from benchmarks.results import ROOT

GUARDS = {"default": "cifar10_audit", "mixed": "cifar10_mixed", "hardened": "cifar10_hardened"}


def point(name: str) -> tuple[list[float], list[float], int]:
    """Clean accuracy, and the share that is right or flagged, each in percent with its interval; and n."""
    tables = json.loads((ROOT / "results" / f"{name}.json").read_text(encoding="utf-8"))["tables"]
    table = next(each for each in tables if each["key"] == "accuracy")
    rows = {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["values"]}
    clean, errors = rows["clean"]["defended accuracy"], rows["worst case"]["undetected errors"]
    left = [100 - 100 * errors[key] for key in ("value", "high", "low")]
    return [100 * clean[key] for key in ("value", "low", "high")], left, clean["n"]


if __name__ == "__main__":
    axes = (figure := Figure(figsize=(5, 3.4), layout="constrained")).subplots()
    for label, name in GUARDS.items():
        (x, left, right), (y, low, high), n = point(name)
        axes.errorbar(x, y, [[y - low], [high - y]], [[x - left], [right - x]], "o", label=f"{label}, n={n}")
    axes.set(
        xlabel="clean accuracy, %", ylabel="right or flagged under the audit, %", title="CIFAR-10, L∞ 8/255"
    )
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(ROOT / "docs/choice.png", dpi=130)
