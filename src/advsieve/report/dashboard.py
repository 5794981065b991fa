"""The training and evaluation dashboards for W&B."""

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from advsieve.errors import InputError
from advsieve.report.logs import require_login


def dashboards(entity: str, project: str) -> list[workspaces.Workspace]:
    def curves(network: str, *measures: str) -> list[panels.LinePlot]:
        return [
            panels.LinePlot(
                title=f"{network} {each}",
                x=f"{network}/epoch",
                y=[f"{network}/{split}_{each}" for split in ("train", "val")],
            )
            for each in measures
        ]

    def tables(*names: str) -> list[panels.WeavePanelSummaryTable]:
        return [panels.WeavePanelSummaryTable(table_name=f"tables/{name}") for name in names]

    def pictures(*keys: str) -> list[panels.MediaBrowser]:
        return [panels.MediaBrowser(media_keys=[key]) for key in keys]

    def bars(title: str, *keys: str) -> panels.BarPlot:
        return panels.BarPlot(title=title, metrics=list(keys))

    def workspace(job: str, sections: dict[str, list]) -> workspaces.Workspace:
        return workspaces.Workspace(
            entity=entity,
            project=project,
            name=f"advsieve {job}",
            sections=[
                workspaces.Section(name=name, panels=each, is_open=True) for name, each in sections.items()
            ],
            runset_settings=workspaces.RunsetSettings(filters=[workspaces.Metric("JobType") == job]),
        )

    training: dict[str, list] = {
        "Losses": [
            *curves("classifier", "loss", "accuracy"),
            *curves("regressor", "loss"),
            *curves("recovery", "loss", "accuracy"),
            *curves("smoothing", "loss", "accuracy"),
        ],
        "Predicted against true λ": [*pictures("plots/lambda"), *tables("lambda")],
    }
    evaluation: dict[str, list] = {
        "Headlines": [
            bars("Detection", "clean/false_alarm_rate", "fgsm/detection_rate", "pgd/detection_rate"),
            bars(
                "Accuracy", "clean/defended_accuracy", "pgd/defended_accuracy", "worst_case/defended_accuracy"
            ),
            bars("Undetected errors", "worst_case/undetected_error_rate"),
        ],
        "ROC and scores": [*pictures("plots/roc", "plots/scores"), *tables("detection", "accuracy")],
        "Leaderboard": tables("leaderboard"),
        "Images": [*tables("examples", "images"), *pictures("gallery/pgd")],
    }
    return [workspace("train", training), workspace("evaluate", evaluation)]


def publish_dashboards(entity: str, project: str) -> list[str]:
    """Save both to the user's W&B project, and return their addresses."""
    require_login("Publishing dashboards")
    try:
        return [each.save().url for each in dashboards(entity, project)]
    except Exception as error:  # it passes on whatever its server or its HTTP client raised
        raise InputError(
            f"W&B refused the dashboards ({error}). Check that {entity}/{project} exists."
        ) from error
