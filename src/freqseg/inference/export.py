"""Export of a model to ONNX, with its preprocessing in the graph and `model.json` as metadata."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.inference import components
from freqseg.inference.card import ModelCard
from freqseg.inference.custom_network import NetworkSource
from freqseg.inference.folds import find_model_directories
from freqseg.inference.model import Model, StrPath, load
from freqseg.inference.onnx_graph import join_graphs
from freqseg.inference.onnx_pipeline import ScanPipeline, Stage


class _StageModule(nn.Module):
    """Adapts a function to the exporter. `network` holds the parameters that the function uses."""

    def __init__(self, stage: Stage, network: nn.Module | None) -> None:
        super().__init__()
        self.stage, self.network = stage, network

    def forward(self, inputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return self.stage.function(*inputs)


def export(
    run: StrPath, out: StrPath, *, network: NetworkSource | None = None, network_only: bool = False
) -> None:
    """Write `run` as a float32 graph from "images" (B, C, *spatial) to "logits" (B, K, *spatial).

    K is the number of label values, so that the argmax is an index into `labels.values`, also with regions.
    With the optional input "spacing", "images" is a whole scan, which the graph resamples, normalises and
    predicts by sliding window. Without it, the graph is the bare network. See docs/how-to/predict.md.

    Args:
        network: As in `load`.
        network_only: Write only the bare network, for runtimes that lack control flow or optional inputs.
    """
    output_path, directories = Path(out), find_model_directories(Path(run))
    if output_path.suffix.lower() != ".onnx":
        raise FreqsegError(f"{output_path} must end in .onnx.")
    if directories != [Path(run)]:
        raise FreqsegError(f"{run} holds one model per fold. Export one of them, such as {directories[0]}.")
    model = load(run, device="cpu", network=network)
    metadata = model.metadata
    graph, multiple = _export_network(model)
    if not network_only:
        graph = join_graphs(graph, _export_pipeline(ScanPipeline(metadata, multiple)))
    properties = {
        "freqseg": metadata.model_dump_json(),
        "multiple": str(list(multiple)),
        "islands": _describe_island_removal(metadata),
    }
    onnx.helper.set_model_props(graph, properties)
    with io.write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())


def _export_network(model: Model) -> tuple[onnx.ModelProto, Sequence[int]]:
    """Return the graph, and what each spatial size of its input must be a multiple of."""
    spec = model.metadata.network
    dynamic_sizes: dict[int, object] = {0: Dim("batch")}
    example_shape = multiple = model.metadata.decoding.window
    if spec.architecture.accepts_any_size:
        multiple = model.network.multiple  # type: ignore[assignment]
        example_shape = tuple(2 * step for step in multiple)
        dynamic_sizes |= {axis: step * Dim(f"blocks{axis}") for axis, step in enumerate(multiple, 2)}
    network = model.network.to(memory_format=torch.contiguous_format)
    stage = Stage(model.compute_logits, ["images"], ["logits"])
    return _export_stage(
        stage, [torch.zeros(2, spec.in_channels, *example_shape)], [dynamic_sizes], network
    ), multiple


def _export_pipeline(pipeline: ScanPipeline) -> list[onnx.ModelProto]:
    examples, graphs = pipeline.create_examples(), []
    for stage in pipeline.stages:
        inputs = [examples[name] for name in stage.input_names]
        dynamic_shapes = [dict.fromkeys(example.dynamic_axes, Dim.DYNAMIC) for example in inputs]
        graphs.append(_export_stage(stage, [example.tensor for example in inputs], dynamic_shapes))
    return graphs


def _export_stage(
    stage: Stage, inputs: list[Tensor], dynamic_shapes: Sequence[object], network: nn.Module | None = None
) -> onnx.ModelProto:
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            _StageModule(stage, network).eval(),
            (inputs,),
            input_names=stage.input_names,
            output_names=stage.output_names,
            dynamic_shapes=[dynamic_shapes],
            verbose=False,
        )
    assert program is not None
    # The exporter records each operation's source file, which would name directories of the user's machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    return program.model_proto


def _describe_island_removal(metadata: ModelCard) -> str:
    """Return the thresholds of `remove_islands` as JSON, since ONNX has no connected-components operator."""
    return json.dumps(
        {
            "min_volumes": [
                [index, metadata.get_min_component_volume(index)] for index in metadata.decoding.single_part
            ],
            "min_mass_fraction": components.MIN_MASS_FRACTION,
            "min_confidence": components.MIN_CONFIDENCE,
            "min_relative_confidence": components.MIN_RELATIVE_CONFIDENCE,
        }
    )


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of torchvision's absence."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
