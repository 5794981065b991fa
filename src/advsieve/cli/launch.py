"""Handing the arguments to Hydra, with its errors turned into short messages."""

import argparse
import difflib
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from advsieve.cli.main import stop
from advsieve.cli.runs import check_unused
from advsieve.cli.settings import parse
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.guard.manifest import read_manifest

CONFIG = "advsieve.conf"
# Either command runs these. The NSS paper's has networks to train, and the others do not.
_STUDIES = {"nss_paper": "train", "shuffle_paper": "evaluate", "leaderboard": "evaluate"}
_PATH_KEYS = ("data_dir", "output_dir", "guard", "classifier.weights", "companion.weights")


def run_with_hydra(command: str, arguments: list[str]) -> None:
    command = next(
        (
            owner
            for name, owner in _STUDIES.items()
            if any(each.startswith(f"experiment={name}") for each in arguments)
        ),
        command,
    )
    sweeping = bool({"-m", "--multirun"} & set(arguments))
    arguments = [_quoted_if_path(argument, sweeping) for argument in arguments]
    if command == "evaluate" and not sweeping:
        arguments = _dataset_of_guard(arguments) + arguments
    arguments = _recipes_for_given(arguments) + arguments
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    own, settings = parser.parse_known_args(arguments)
    if not any(argument.startswith("-") for argument in settings):
        _check(command, settings, own.config_dir)
    typed = sys.argv

    @hydra.main(config_path=f"pkg://{CONFIG}", config_name=command)
    def job(config: DictConfig) -> None:
        # Lightning starts the other processes with the command as it was typed.
        sys.argv = typed
        try:
            values: Any = OmegaConf.to_container(config, resolve=True)
            settings, folder = parse(command, values), Path(HydraConfig.get().runtime.output_dir)
            if command == "train":
                check_unused(folder, settings)
            _keep_config(config, folder / ".hydra")
            pkgutil.resolve_name(settings.job)(settings, folder)
        except (InputError, OSError) as error:
            stop(error)
        except RuntimeError as error:
            # gloo reports a dead peer as a plain RuntimeError.
            if not re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
                raise
            stop(InputError("Another process of this job died. The same command carries on from here."))

    sys.argv = [typed[0], *arguments]
    try:
        job()
    finally:
        sys.argv = typed


def _keep_config(config: DictConfig, folder: Path) -> None:
    """Hydra would write these before a run could be refused, over those of the run that is there."""
    write_atomically(folder / "config.yaml", OmegaConf.to_yaml(config))
    write_atomically(folder / "overrides.yaml", OmegaConf.to_yaml(HydraConfig.get().overrides.task))


def _quoted_if_path(argument: str, sweeping: bool) -> str:
    """Hydra's grammar would refuse commas and accents in a path, and read `2024` as a number."""
    key, _, value = argument.partition("=")
    if key not in _PATH_KEYS or value in ("", "null") or value[0] in "'\"" or (sweeping and "," in value):
        return argument
    return f"{key}={_quoted(Path(value).expanduser())}"


def _quoted(path: Path) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + (match[2] and "\\'"), str(path)) + "'"


def _recipes_for_given(arguments: list[str]) -> list[str]:
    """A trained network is hardened gently, whatever recipe the data set has for its own."""
    keys = {argument.partition("=")[0] for argument in arguments}
    named = keys & {"classifier.name", "classifier._target_"}
    gentle = named and "experiment=hardened" in arguments and "classifier" not in keys
    return ["classifier=folder_hardened"] if gentle else []


def _dataset_of_guard(arguments: list[str]) -> list[str]:
    """A guard that is given without a data set is judged on its own."""
    by_key = {argument.partition("=")[0]: argument for argument in arguments}
    if (
        "guard" not in by_key
        or "dataset" in by_key
        or not (folder := _check("evaluate", [by_key["guard"]]).guard)
    ):
        return []
    dataset = read_manifest(str(folder)).get("about", {}).get("dataset")
    if dataset not in options_of("dataset"):
        raise InputError(
            f"The guard in {folder} names no data set. Say which to judge it on with dataset=NAME."
        )
    return [f"dataset={dataset}"]


def _check(command: str, arguments: list[str], own: Path | None = None) -> DictConfig:
    """Compose the config once, to explain a mistake before Hydra suggests adding the mistyped key."""
    pairs = [argument.partition("=") for argument in arguments]
    search = [f"hydra.searchpath=[{_quoted(own.resolve())}]"] if own else []
    with hydra.initialize_config_module(CONFIG):
        choices = hydra.compose(command, return_hydra_config=True).hydra.runtime.choices
        groups = [name for name in choices if name.isidentifier()]
        for key, equals, value in pairs:
            if not equals and not key.startswith("~"):
                raise InputError(
                    f"Cannot read {key!r}. Write each setting as KEY=VALUE, with no spaces around the =."
                )
            if key in groups and value not in (options := options_of(key, own)):
                raise InputError(f"There is no {key} {value!r}. Choose from: {', '.join(options)}.")
        try:
            config = hydra.compose(command, search + arguments)
            OmegaConf.to_container(config, resolve=True)
            return config
        except OverrideParseException as error:
            mend = "Put quotes around the value and the whole setting: 'KEY=\"a,b\"'."
            raise InputError(f"Cannot read {error.override!r}. {mend}") from error
        except YAMLError as error:
            raise InputError(f"Mend this YAML: {' '.join(str(error).split())}.") from error
        except (HydraException, OmegaConfBaseException) as error:
            cause = str(error).splitlines()[0]
        try:
            chosen = hydra.compose(command, search + ["".join(pair) for pair in pairs if pair[0] in groups])
        except HydraException as error:
            raise InputError(f"These choices do not go together in {command}: {cause}") from error
    known = [*_keys(OmegaConf.to_container(chosen)), *groups]
    for key, _, _ in pairs:
        if key not in known and not key.startswith(("+", "~", "hydra")):
            raise InputError(f"{command} has no setting {key!r}. {_suggestion(key, known)}")
    raise InputError(
        f"{cause} {'To sweep over values add --multirun. ' if 'Ambiguous' in cause else ''}See --help."
    )


def _suggestion(key: str, known: list[str]) -> str:
    if key.startswith("detector.") and "detector._target_" not in known:
        return "Name the detector too, as in detector=shuffle."
    close = difflib.get_close_matches(key, known, 1) or [name for name in known if name.endswith(f".{key}")]
    return f"Did you mean {close[0]}?" if close else "Add --help to see them all."


def options_of(group: str, own: Path | None = None) -> list[str]:
    added = own.glob(f"{group}/*") if own else ()
    names = {entry.name for entry in (*(files(CONFIG) / group).iterdir(), *added)}
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def _keys(values: Any, prefix: str = "") -> Iterator[str]:
    for key, value in values.items() if isinstance(values, dict) else ():
        yield f"{prefix}{key}"
        yield from _keys(value, f"{prefix}{key}.")
