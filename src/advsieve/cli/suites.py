"""A suite, for a caller who is not on the command line."""

from collections.abc import Mapping
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from advsieve.cli import build
from advsieve.cli.launch import CONFIG, options_of
from advsieve.cli.settings import parse
from advsieve.errors import InputError
from advsieve.training.recipe import Certification


def suite_named(
    name: str, dataset: str | None, eps: float | None
) -> tuple[Mapping[str, Any], Certification | None]:
    if name not in options_of("suite"):
        raise InputError(f"There is no suite {name!r}. Choose from: {', '.join(options_of('suite'))}.")
    choices = [f"suite={name}", f"dataset={dataset if dataset in options_of('dataset') else 'folder'}"]
    # The caller may be a Hydra application too.
    state = GlobalHydra.instance()
    theirs, state.hydra = state.hydra, None
    try:
        with hydra.initialize_config_module(CONFIG):
            values: Any = OmegaConf.to_container(hydra.compose("evaluate", choices), resolve=True)
    finally:
        GlobalHydra.instance().hydra = theirs
    settings = parse("evaluate", values | {"eps": eps})
    return build.attacks(settings), settings.suite.certification
