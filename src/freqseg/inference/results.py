"""The status of each scan in a call of `predict`, and its row in `trust.csv`."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from freqseg.inference.manifest import TrustRow
from freqseg.inference.messages import list_messages
from freqseg.inference.notebook import render_results
from freqseg.inference.trust import Trust
from freqseg.io.redaction import DirectoryRedactor


@dataclass(frozen=True)
class PredictionResult:
    """The result for one scan.

    Attributes:
        name: The scan's case name.
        mask: Its mask file, or None if the prediction failed.
        error: Why the prediction failed or, if there is a `mask`, why a further file could not be written.
        kept: Whether the existing files were left unchanged, because one of them was edited.
        skipped: Whether an earlier call had finished the scan, with the same model and options.
    """

    name: str
    mask: Path | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()
    trust: Trust | None = None
    kept: bool = False
    skipped: bool = False

    @property
    def messages(self) -> list[str]:
        """The warnings, the trust reasons and the error."""
        return list_messages(self.warnings, self.trust) + ([self.error] if self.error else [])


class PredictionResults(list[PredictionResult]):
    """A list that a notebook displays as a table."""

    def _repr_html_(self) -> str:
        return render_results(self)


def create_trust_row(result: PredictionResult, source_paths: Iterable[Path], model_hash: str) -> TrustRow:
    """Return the result's row, without the directories of the absolute `source_paths`."""
    trust = result.trust
    reasons = " ".join([*(trust.reasons if trust else ()), *([] if result.mask else [result.error or ""])])
    status = "failed" if not result.mask else "unknown" if not trust else "yes" if trust.flagged else "no"
    expected_dice = trust.expected_dice if trust else None
    return {
        "case": result.name,
        "mask": result.mask.name if result.mask else None,
        "flagged": status,
        "shift": round(trust.shift, 3) if trust else None,
        "confidence": round(trust.confidence, 4) if trust else None,
        "reasons": DirectoryRedactor(source_paths).remove_directories(reasons, result.name),
        **{f"shift_{group}": round(shift, 3) for group, shift in (trust.shifts if trust else {}).items()},
        "expected_dice": None if expected_dice is None else round(expected_dice, 4),
        "model_hash": model_hash,
        "version": _get_version(),
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
    }


def rank_trust_row(row: TrustRow) -> tuple[bool, float, bool, float]:
    """Sort key, worst first: failed scans, then by expected Dice, flag and confidence."""
    is_flagged, expected_dice = row.get("flagged") == "yes", row.get("expected_dice")
    if expected_dice is None:  # Among masks with an estimate, it comes first if flagged and otherwise last.
        expected_dice = 0.0 if is_flagged else 1.0
    return bool(row["mask"]), float(expected_dice), not is_flagged, float(row.get("confidence") or 0)


@cache
def _get_version() -> str:
    return version("freqseg")
