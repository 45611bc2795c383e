"""Predicting many scans into a directory. A scan that fails does not stop the others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.inference.class_styles import create_styles, list_segments
from freqseg.inference.corrections import MaskContent, MaskDirectory
from freqseg.inference.digests import (
    compute_digest,
    compute_file_digest,
    compute_mask_digest,
    compute_model_hash,
    compute_scan_digest,
    compute_scan_stat_digest,
)
from freqseg.inference.manifest import MaskGrid, OutputManifest, PredictionRecord
from freqseg.inference.model import Model
from freqseg.inference.output_directory import (
    REPORT_FILE,
    OutputDirectory,
    OutputKind,
    OutputName,
    explain_write_error,
    open_output_directory,
)
from freqseg.inference.prediction import Prediction
from freqseg.inference.results import PredictionResult, PredictionResults, create_trust_row
from freqseg.inference.summaries import (
    WorklistEntry,
    build_worklist,
    write_label_tables,
    write_tables,
    write_text_summary,
)
from freqseg.inference.trust import Trust
from freqseg.io.directories import is_prediction_directory
from freqseg.io.names import make_absolute
from freqseg.io.redaction import DirectoryRedactor
from freqseg.io.scan_discovery import NoScansError
from freqseg.io.scans import read_scan_frames
from freqseg.io.segments import create_segments
from freqseg.io.writing import check_dicom_seg_support, write_dicom_seg, write_rtstruct


@dataclass(frozen=True)
class OutputOptions:
    """The keyword arguments of `predict` that select its files."""

    probabilities: bool = False
    dicom_seg: bool = False
    rtstruct: bool = False
    segments_path: Path | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.dicom_seg:
            check_dicom_seg_support()


class ReportWriter(Protocol):
    """The page of an output directory. `freqseg.reports`, a higher layer, implements it."""

    def is_preview_current(self, masks: MaskDirectory, mask: str) -> bool: ...

    def update_preview(
        self, masks: MaskDirectory, mask: str, image: io.Image, predicted: MaskContent | None
    ) -> None: ...

    def render_html(self, masks: MaskDirectory, worklist: Sequence[WorklistEntry]) -> str: ...


def predict_files(
    model: Model,
    inputs: Sequence[Path],
    output_path: Path,
    options: OutputOptions,
    report: ReportWriter | None,
    on_result: Callable[[PredictionResult, int], None],
    on_warning: Callable[[str], None],
) -> PredictionResults:
    """`freqseg.predict`, with callbacks in place of Python warnings."""
    job = _BatchJob(model, options, report, on_warning)
    directories = [output_path, *filter(is_prediction_directory, inputs)]
    own_files = [path / file for path in directories for file in OutputManifest.from_directory(path).files]
    try:
        scans = model.find_scans(inputs, exclude=[output_path, *own_files])
    except NoScansError:
        if is_prediction_directory(output_path):  # Masks may have been corrected since the last call.
            job.process_scans([], inputs, output_path, on_result)
        raise
    return job.process_scans(scans, inputs, output_path, on_result)


class _BatchJob:
    """One call of `predict`. `directory` is set while it holds the lock."""

    directory: OutputDirectory

    def __init__(
        self, model: Model, options: OutputOptions, report: ReportWriter | None, warn: Callable[[str], None]
    ) -> None:
        self.model, self.options, self.report, self.warn = model, options, report, warn
        self.classes, self.model_hash = model.metadata.labels.class_values, compute_model_hash(model)
        self.segments = create_segments(list_segments(self.classes), options.segments_path)
        self.styles = create_styles(self.classes, self.segments)

    def process_scans(
        self,
        scans: Sequence[io.Scan],
        inputs: Sequence[Path],
        output_path: Path,
        on_result: Callable[[PredictionResult, int], None],
    ) -> PredictionResults:
        results = PredictionResults()
        with open_output_directory(output_path, self.options.overwrite, self.warn) as self.directory:
            self.directory.validate_outputs(scans, inputs)
            self.directory.manifest.styles[compute_digest(self.classes)] = self.styles
            try:
                for scan in scans:
                    results.append(self._try_scan(scan))
                    on_result(results[-1], len(scans))
            finally:
                with explain_write_error(output_path):
                    worklist = build_worklist(self.directory.masks)
                    write_tables(self.directory, worklist)
            with explain_write_error(output_path):
                write_label_tables(self.directory, self.classes, self.styles)
            for _, current in worklist:
                for message in current.warnings if current else ():
                    self.warn(message)
            self._write_report(worklist)
        return results

    def _try_scan(self, scan: io.Scan) -> PredictionResult:
        # Absolute paths can be removed from messages without mistaking a word for a directory.
        scan, directory = replace(scan, paths=tuple(map(make_absolute, scan.paths))), self.directory
        try:
            with explain_write_error(directory.path):
                result, failure_row = self._process_scan(scan), None
        except FreqsegError as error:
            result = PredictionResult(scan.name, error=self._format_error(error))
            paths = [*scan.paths, make_absolute(directory.path / "mask")]
            failure_row = create_trust_row(result, paths, self.model_hash)
        directory.set_failure(OutputName.from_scan(scan), failure_row)
        return result

    def _process_scan(self, scan: io.Scan) -> PredictionResult:
        directory, stat_digest = self.directory, compute_scan_stat_digest(scan)
        name = directory.find_name(stat_digest)
        result = self._find_existing_result(scan, name) if name else None
        if (
            name
            and result
            and (not self.report or self.report.is_preview_current(directory.masks, name.mask))
        ):
            return result

        frames = read_scan_frames(scan)
        scan_digest = compute_scan_digest(frames)
        name = directory.choose_name(OutputName.from_scan(scan), scan_digest, frames[0])
        # A SEG or RTSTRUCT refers to UIDs, which can change while the voxels stay the same.
        header_digest = None
        if self._has_dicom_output(scan):
            header_digest = compute_digest(*sorted(map(compute_file_digest, scan.paths)))
        record = directory.manifest.predictions.get(name.mask)
        if record and header_digest not in (None, record.header_digest):
            record.settings_digest = None
        if result := self._find_existing_result(scan, name):
            if record and directory.manifest.sources[name.mask] == scan_digest:
                record.stat_digest = stat_digest
            self._update_preview(name, frames[0], None)
            return result
        return self._predict_scan(scan, name, frames, scan_digest, stat_digest, header_digest)

    def _predict_scan(
        self,
        scan: io.Scan,
        name: OutputName,
        frames: Sequence[io.Image],
        scan_digest: str,
        stat_digest: str | None,
        header_digest: str | None,
    ) -> PredictionResult:
        directory, mask, prediction = self.directory, name.mask, self.model.segment_frames(frames)
        arrays = np.unstack(prediction.array, axis=-1) if prediction.is_time_series else [prediction.array]
        content = MaskContent(arrays, frames[0], self.classes)
        with directory.stage_files(name):
            prediction.save(directory.staging_path / mask)
            further_files, errors = self._write_further_files(prediction, scan, name)
            messages = (*prediction.warnings, *self._list_output_notes(scan, name))
            error = " ".join(errors) or None
            result = PredictionResult(scan.name, directory.path / mask, error, messages, prediction.trust)
            record = PredictionRecord(
                settings_digest=None if errors else self._compute_settings_digest(scan),
                stat_digest=stat_digest,
                header_digest=header_digest,
                mask_digest=compute_mask_digest(arrays),
                grid=MaskGrid.from_image(frames[0]),
                frame_count=len(frames),
                channel_count=frames[0].channels,
                channel_names=self.model.metadata.channel_names,
                trust=_redact_trust(prediction.trust, scan),
                further_files=further_files,
                unrelated_files=directory.masks.find_namesakes(mask),
            )
            file_digest = compute_file_digest(directory.staging_path / mask)
            update = OutputManifest(
                sources={mask: scan_digest},
                trust={mask: create_trust_row(result, scan.paths, self.model_hash)},
                classes={mask: self.classes},
                predictions={mask: record},
                measurements={mask: content.measure_classes(file_digest, is_edited=False)},
            )
            if kept_result := self._find_kept_result(scan, name):  # edited during the prediction
                return kept_result
            directory.commit_prediction(name, update)
        self._update_preview(name, frames[0], content)
        return result

    def _has_dicom_output(self, scan: io.Scan) -> bool:
        return scan.is_series and (self.options.dicom_seg or self.options.rtstruct)

    def _compute_settings_digest(self, scan: io.Scan) -> str:
        options = self.options
        dicom = (options.dicom_seg, options.rtstruct, self.segments) if self._has_dicom_output(scan) else None
        return compute_digest(self.model_hash, options.probabilities, dicom)

    def _find_existing_result(self, scan: io.Scan, name: OutputName) -> PredictionResult | None:
        directory = self.directory
        if kept_result := self._find_kept_result(scan, name):
            return kept_result
        if not directory.is_finished(name, self._compute_settings_digest(scan)):
            return None
        messages = (*scan.notes, *self._list_output_notes(scan, name))
        trust = directory.manifest.predictions[name.mask].trust
        return PredictionResult(scan.name, directory.path / name.mask, None, messages, trust, skipped=True)

    def _find_kept_result(self, scan: io.Scan, name: OutputName) -> PredictionResult | None:
        directory = self.directory
        if not (edited_files := directory.find_edited_files(name)):
            return None
        message = f"Kept {', '.join(map(str, edited_files))}: edited, or not written by `predict`."
        current = (
            directory.masks.find_current_mask(name.mask) if name.mask in directory.manifest.sources else None
        )
        if not (mask_path := directory.path / (current.file if current else name.mask)).is_file():
            raise FreqsegError(f"{message} Move it elsewhere to predict this scan.")
        return PredictionResult(scan.name, mask_path, warnings=(*scan.notes, message), kept=True)

    def _list_output_notes(self, scan: io.Scan, name: OutputName) -> list[str]:
        messages = []
        if (self.options.dicom_seg or self.options.rtstruct) and not scan.is_series:
            messages.append("The scan is not DICOM, so it gets no SEG or RTSTRUCT.")
        if name.mask != scan.output_name:
            messages.append(
                f"The mask is named {name.mask}, since the name {scan.output_name} belongs to another scan "
                "or is too long."
            )
        return messages

    def _write_further_files(
        self, prediction: Prediction, scan: io.Scan, name: OutputName
    ) -> tuple[list[str], list[str]]:
        """Stage the requested files besides the mask. Returns them, and the error of each that fails."""

        def write_dicom(write_file: Callable[..., None], path: Path) -> None:
            if prediction.is_time_series:
                raise FreqsegError(
                    f"{scan.name} is a time series, for which no SEG or RTSTRUCT can be written."
                )
            write_file(prediction.array, prediction.image, path, self.segments, self.model_hash)

        writers: dict[OutputKind, Callable[[Path], None]] = {}
        if self.options.probabilities:
            writers["probabilities"] = prediction.save_probabilities
        if self.options.dicom_seg and scan.is_series:
            writers["dicom_seg"] = partial(write_dicom, write_dicom_seg)
        if self.options.rtstruct and scan.is_series:
            writers["rtstruct"] = partial(write_dicom, write_rtstruct)
        errors = []
        for kind, write_file in writers.items():
            try:
                write_file(self.directory.staging_path / name.files[kind])
            except FreqsegError as error:
                errors.append(self._format_error(error))
        return [name.files[kind] for kind in writers], errors

    def _format_error(self, error: FreqsegError) -> str:
        return str(error).replace(str(self.directory.staging_path), str(self.directory.path))

    def _update_preview(self, name: OutputName, image: io.Image, predicted: MaskContent | None) -> None:
        try:
            if self.report:
                self.report.update_preview(self.directory.masks, name.mask, image, predicted)
        except Exception as error:  # No error in the report may make a finished scan look like a failure.
            self.warn(f"{name.mask} is saved, but its preview for {REPORT_FILE} failed: {error}")

    def _write_report(self, worklist: Sequence[WorklistEntry]) -> None:
        try:
            if self.report:
                page = self.report.render_html(self.directory.masks, worklist)
                write_text_summary(self.directory, REPORT_FILE, page)
        except Exception as error:
            self.warn(f"The masks are saved, but {REPORT_FILE} failed: {error}")


def _redact_trust(trust: Trust | None, scan: io.Scan) -> Trust | None:
    """Return what the manifest can store: finite numbers, and reasons without directories."""
    if trust is None or not math.isfinite(trust.shift + trust.confidence):
        return None
    redactor = DirectoryRedactor(scan.paths)
    return replace(trust, reasons=tuple(redactor.remove_directories(r, scan.name) for r in trust.reasons))
