"""How each metric is titled and formatted, in every table and page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricSpec:
    """A distance has units, and lower is better. Any other metric is an overlap in [0, 1]."""

    title: str
    is_distance: bool = False

    @property
    def digit_count(self) -> int:
        return 2 if self.is_distance else 3

    def format_title(self, units: str) -> str:
        return f"{self.title}, {units}" if self.is_distance else self.title

    def format_value(self, value: float | None) -> str:
        return "n/a" if value is None else f"{value:.{self.digit_count}f}"


METRICS = {
    "dice": MetricSpec("Dice"),
    "iou": MetricSpec("IoU"),
    "surface_dice": MetricSpec("Surface Dice"),
    "slice_dice": MetricSpec("Slice Dice"),
    "assd": MetricSpec("ASSD", is_distance=True),
    "hd95": MetricSpec("HD95", is_distance=True),
    "hd": MetricSpec("HD", is_distance=True),
}
