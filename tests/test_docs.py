import json
import re
from pathlib import Path

import matplotlib
import torch

ROOT = Path(__file__).parents[1]


def test_the_notebook_shows_what_it_says():
    matplotlib.use("agg")
    names = {}
    for cell in json.loads((ROOT / "notebooks/nss_and_bm3d.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert (names["features"][1, :2] > names["features"][0, :2]).all() and names["psnr"].argmax() == 2


def test_the_readmes_example(digit_net, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = digits
    names = {
        "classifier": digit_net,
        "images": images[:120],
        "labels": labels[:120],
        "new_images": images[-4:],
        "new_labels": labels[-4:],
    }
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert torch.equal(names["verdict"].label, names["new_labels"])
    assert 0 < (names["cleaned"] - images[-4:]).abs().mean() < 0.05


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 8 and [target for page, target in links if not (page.parent / target).exists()] == []
