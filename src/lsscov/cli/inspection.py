"""The `inspect` command."""

import sys

from . import common
from .mock_options import InputOptions, Sources


def run_inspect(sources: Sources, inputs: InputOptions, as_json: common.AsJson = False) -> None:
    """Show how mocks or a measurement are read: format, bins, and the use of each column."""
    from ..io.reporting import report_interpretations
    from ..mocks.reading import inspect_source

    with report_interpretations(None):
        report = inspect_source(sources, **inputs.build_arguments())
    if not as_json:
        sys.stdout.writelines(
            f"{common.escape_controls(line)}\n" for line in str(report).split("\n")
        )
        return
    bins = report.bins
    fields: dict[str, object] = {
        "format": report.format,
        "n_mocks": report.n_mocks,
        "arrangement": report.arrangement,
    }
    fields |= {"n_bins": len(bins), "x": bins.x, "edges": bins.edges, "unit": bins.unit}
    common.print_report(fields | {"columns": [use._asdict() for use in report.columns]}, as_json)
