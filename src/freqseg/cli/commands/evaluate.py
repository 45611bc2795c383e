"""`freqseg evaluate` and `freqseg compare`."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from freqseg.errors import FreqsegWarning

MapOption = Annotated[
    list[str] | None,
    Option(
        "--map",
        metavar="FROM=TO",
        help="Read one class as another, by name or value; repeatable. FROM may be '*' for all other "
        "classes, and TO may be background or ignore.",
    ),
]
Tolerance = Annotated[float, Option(help="The distance that surface Dice accepts, in mm.")]
Classes = Annotated[
    list[str] | None, Option("--class", help="Score only this class, by name or value; repeatable.")
]
Ignore = Annotated[int | None, Option(help="A value that marks reference voxels to leave out.")]
Binary = Annotated[bool, Option("--binary", help="Score all classes together as one.")]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Allow references with no prediction.")]


def evaluate(
    predicted: Annotated[Path, Argument(help="A directory of masks, one mask, or a CSV.")],
    reference: Annotated[
        Path, Argument(help="The reference masks: a directory, a data set, a file or a CSV.")
    ],
    out: Annotated[Path | None, Option("--out", "-o", help="Also write a .json, .csv or .html file.")] = None,
    tolerance: Tolerance = 1.0,
    classes: Classes = None,
    label_mapping: MapOption = None,
    ignore: Ignore = None,
    binary: Binary = False,
    protocol: Annotated[str, Option(help="volume; or lrfs, to add that paper's per-slice Dice.")] = "volume",
    skip_missing: SkipMissing = False,
) -> None:
    """Score masks against references: overlap, surface distances and volume bias."""
    from freqseg import metrics
    from freqseg.cli.console import console
    from freqseg.cli.scores import print_evaluation
    from freqseg.metrics.evaluation import validate_output_path

    if out:
        validate_output_path(out)
    with warnings.catch_warnings(action="ignore", category=FreqsegWarning):  # They follow the tables.
        evaluation = metrics.evaluate(
            predicted,
            reference,
            classes=classes or None,
            label_mapping=label_mapping,
            ignore=ignore,
            binary=binary,
            tolerance=tolerance,
            protocol=protocol,
            skip_missing=skip_missing,
        )
    if out:
        evaluation.save(out)
    print_evaluation(evaluation, console)


def compare(
    masks_a: Annotated[Path, Argument(help="The masks of model A.")],
    masks_b: Annotated[Path, Argument(help="The masks of model B, for the same scans.")],
    reference: Annotated[Path, Option(help="The reference masks: a directory, a data set or a CSV.")],
    out: Annotated[Path | None, Option("--out", "-o", help="Also write a .json or .html file.")] = None,
    seeds_a: Annotated[
        list[Path] | None, Option("--with-a", help="The masks of another seed of A; repeatable.")
    ] = None,
    seeds_b: Annotated[
        list[Path] | None, Option("--with-b", help="The masks of another seed of B; repeatable.")
    ] = None,
    tolerance: Tolerance = 1.0,
    classes: Classes = None,
    label_mapping: MapOption = None,
    ignore: Ignore = None,
    binary: Binary = False,
    skip_missing: SkipMissing = False,
    include_edited: Annotated[
        bool, Option("--include-edited", help="Also compare masks that were edited after `predict`.")
    ] = False,
) -> None:
    """Test whether model B is better than model A, with paired 95% intervals."""
    from freqseg.cli.console import console
    from freqseg.cli.scores import print_tables
    from freqseg.studies.comparison import compare_masks
    from freqseg.studies.comparison_results import validate_comparison_path

    if out:
        validate_comparison_path(out)
    comparison = compare_masks(
        [masks_a, *(seeds_a or [])],
        [masks_b, *(seeds_b or [])],
        reference,
        classes=classes or None,
        label_mapping=label_mapping,
        ignore=ignore,
        binary=binary,
        tolerance=tolerance,
        skip_missing=skip_missing,
        include_edited=include_edited,
    )
    if out:
        comparison.save(out)
    print_tables(comparison.build_tables(), console)
    console.print(comparison.format_caption())
    console.print(comparison.verdict, style="bold")
