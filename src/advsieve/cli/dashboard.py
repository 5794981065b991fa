"""`advsieve dashboard`."""

from argparse import Namespace

from advsieve.report.dashboard import publish_dashboards


def run(options: Namespace) -> int:
    print(*publish_dashboards(options.entity, options.project), sep="\n")
    return 0
