"""`freqseg.report`: the page for a directory that holds a run, a cross-validation or a study."""

from os import PathLike
from pathlib import Path

from freqseg.errors import FreqsegError
from freqseg.inference.custom_network import NetworkSource
from freqseg.inference.folds import FOLDS_FILE
from freqseg.reports.page import Report
from freqseg.reports.run_page import build_folds_report, build_run_report
from freqseg.runs.directory import RunDirectory
from freqseg.runs.request import DataSources
from freqseg.studies.results import RESULTS_FILE


def report(
    folder: str | PathLike[str],
    *,
    data: DataSources | None = None,
    device: str | None = None,
    network: NetworkSource | None = None,
) -> Report:
    """Return the page for a run or a study. Nothing is written until its `save` is called.

    Args:
        data: A run's training data, if it has moved. Its cases must match the hashes in `run.json`.
        network: For a run that trained a custom network: a factory or an instance, as for `freqseg.load`.
    """
    path = Path(folder)
    if (path / RESULTS_FILE).is_file():
        from freqseg.reports.study_page import build_study_report  # A run's page needs none of its imports.

        return build_study_report(path)
    if (path / FOLDS_FILE).is_file():
        return build_folds_report(path)
    if RunDirectory(path).record_file.is_file():
        return build_run_report(path, data, device, network)
    raise FreqsegError(
        f"{path} holds no run.json or {RESULTS_FILE}. Give a directory that `train` or `study` wrote."
    )
