"""The settings that were typed. Each is honoured or refused, never ignored."""

from collections.abc import Mapping

from hydra.core.hydra_config import HydraConfig

from advsieve.errors import InputError


def typed(key: str) -> list[str]:
    """The overrides of this key and those below it. With a final dot, only of the latter."""
    found = []
    for override in HydraConfig.get().overrides.task:
        name, _, value = override.lstrip("+").partition("=")
        if (name == key or name.startswith(key.removesuffix(".") + ".")) and value != "null":
            found.append(override)
    return found


def chosen(group: str) -> str | None:
    return HydraConfig.get().runtime.choices.get(group)


def refuse_unused(reasons: Mapping[str, str]) -> None:
    """`reasons` says why each key would have no effect on this run."""
    for key, reason in reasons.items():
        if overrides := typed(key):
            raise InputError(f"{overrides[0]} would have no effect: {reason}. Leave it out.")
