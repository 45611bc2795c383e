"""`freqseg study`."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from freqseg.errors import FreqsegWarning


def study(
    file: Annotated[Path, Argument(help="A study's TOML file.")],
    out: Annotated[Path, Option("--out", "-o", help="The study's directory. Its finished runs are reused.")],
    data: Annotated[Path, Option(help="The directory that the sites' paths are relative to.")] = Path(),
    sites: Annotated[
        list[str] | None, Option("--site", metavar="NAME=PATH", help="Another path for a site; repeatable.")
    ] = None,
    scale: Annotated[str | None, Option(help="One of the file's scales, instead of its default.")] = None,
    tasks: Annotated[list[str] | None, Option("--task", help="Run only this task; repeatable.")] = None,
    devices: Annotated[list[str] | None, Option("--device", help="cpu, cuda or cuda:N; repeatable.")] = None,
    jobs: Annotated[int, Option(help="Parallel runs on each device, with one thread each.")] = 1,
    slurm: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Run on Slurm, with this submitit parameter; repeatable."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the file and data, and list the runs.")] = False,
    tables: Annotated[bool, Option("--tables", help="Train nothing: tabulate what is finished.")] = False,
) -> None:
    """Train and score variants over seeds and sites, and compare them."""
    from freqseg.cli.study import parse_site_paths, print_results, print_runs, run_study
    from freqseg.studies.study import open_study

    opened_study = open_study(
        file,
        out,
        data=data,
        sites=parse_site_paths(sites or []),
        scale=scale,
        tasks=tasks or [],
        devices=devices or [],
        tables_only=tables and not dry_run,
    )
    # `print_results` lists the results' warnings below the tables.
    warnings.filterwarnings("ignore", category=FreqsegWarning, module=r"freqseg\.cli\.(commands\.)?study")
    if dry_run:
        print_runs(opened_study)
    elif tables:
        print_results(opened_study.tabulate(), out)
    else:
        run_study(opened_study, jobs, slurm or [])
