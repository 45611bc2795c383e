"""Overlap and surface metrics, for arrays and for files. Needs no torch."""

from freqseg.metrics.cases import axial_axis, find_slice_axis, score_case
from freqseg.metrics.evaluation import Evaluation, Summary
from freqseg.metrics.files import PROTOCOLS, evaluate
from freqseg.metrics.overlap import dice_by_class
from freqseg.metrics.scoring import METRIC_NAMES, ClassScores, Metrics, score
from freqseg.metrics.specs import METRICS, MetricSpec

__all__ = [
    "METRICS",
    "METRIC_NAMES",
    "PROTOCOLS",
    "ClassScores",
    "Evaluation",
    "MetricSpec",
    "Metrics",
    "Summary",
    "axial_axis",
    "dice_by_class",
    "evaluate",
    "find_slice_axis",
    "score",
    "score_case",
]
