import inspect
import json
import re
import shlex
from functools import partial
from pathlib import Path

import matplotlib
import pytest
import torch

import advsieve
from advsieve.adaptive.plan import Effort
from advsieve.cli.main import launch, parser
from advsieve.cli.settings import parse
from benchmarks.results import filled

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("notebook", "claim"),
    [
        ("nss_and_bm3d", "(features[1, :2] > features[0, :2]).all() and psnr.argmax() == 2"),
        ("shuffledetect", "labels[1, 0] == 859 and scores[0] < scores[1] == 1"),
        ("your_own_model", "false_alarms < 0.08 and caught > 0.8 and aware.undetected_error_rate > 0.3"),
    ],
)
def test_the_notebooks_show_what_they_say(notebook, claim):
    matplotlib.use("agg")
    names = {}
    for cell in json.loads((ROOT / f"notebooks/{notebook}.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert eval(claim, names)


def test_the_tables_in_the_docs_are_those_of_the_result_files():
    pages = [page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md")]
    assert "<!-- results" in "".join(pages) and [*map(filled, pages)] == pages


def documented_commands():
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    typed = re.findall(
        r"(?:^|`)(?:python|advsieve) "
        r"((?:train|evaluate|scan|purify|audit|calibrate|export|cache|dashboard)(?:\.py)? [^`#\n]+)",
        text.replace("\\\n", ""),
        re.MULTILINE,
    )
    return sorted({each.strip() for each in typed if "--config-dir" not in each and "NAME" not in each})


@pytest.mark.parametrize("command", documented_commands())
def test_documented_commands_are_understood(command, monkeypatch, tmp_path):
    """Up to where the work would start. The tests of each command run its small form whole."""

    class Understood(BaseException):
        pass

    def understood(*given):
        parse(*given)
        raise Understood

    name, *arguments = shlex.split(command)
    if name.removesuffix(".py") not in ("train", "evaluate"):
        assert parser().parse_args([name, *arguments]).command == name
        return
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("advsieve.cli.launch.parse", understood)
    monkeypatch.setattr("advsieve.cli.launch.read_manifest", lambda folder: {"about": {"dataset": "cifar10"}})
    with pytest.raises(Understood):
        launch(name.removesuffix(".py"), arguments)


def test_the_readmes_example(digit_net, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("advsieve.api.Effort", partial(Effort, steps=3, rivals=1, queries=3, study=0))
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
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [
        (page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 8 and [target for page, target in links if not (page.parent / target).exists()] == []


def test_every_public_function_shows_its_signature():
    public = (getattr(advsieve, name) for name in advsieve.__all__)
    assert all(inspect.signature(each).parameters for each in public if inspect.isfunction(each))
