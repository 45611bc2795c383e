"""Joining the exported network and pipeline into one ONNX graph that holds the weights once."""

from collections.abc import Sequence

import onnx
from onnx import TensorProto, compose, helper

from freqseg.inference.onnx_pipeline import PLACEHOLDER_DOMAIN


def join_graphs(network: onnx.ModelProto, stages: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    """Return a model that runs `stages` if the optional input "spacing" is given, and else `network`."""
    network_graph = compose.add_prefix_graph(network.graph, "network/")
    stage_graphs = [
        compose.add_prefix_graph(stage.graph, f"stage{index}/", rename_inputs=False, rename_outputs=False)
        for index, stage in enumerate(stages)
    ]
    stage_nodes = [node for graph in stage_graphs for node in graph.node]
    (placeholder,) = (node for node in stage_nodes if node.domain == PLACEHOLDER_DOMAIN)
    network_input, network_output = map(_declare_tensor, ("network/images", "network/logits"))
    scan_body = helper.make_graph(network_graph.node, "window", [network_input], [network_output])
    placeholder.CopyFrom(
        helper.make_node("Scan", placeholder.input, placeholder.output, body=scan_body, num_scan_inputs=1)
    )

    pipeline_nodes = [helper.make_node("OptionalGetElement", ["spacing"], ["scan_spacing"]), *stage_nodes]
    network_nodes = [helper.make_node("Identity", ["images"], ["network/images"]), *network_graph.node]
    branches = {
        "then_branch": helper.make_graph(pipeline_nodes, "pipeline", [], [_declare_tensor("scan_logits")]),
        "else_branch": helper.make_graph(network_nodes, "network", [], [network_output]),
    }
    spacing_type = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [3]))
    graph = helper.make_graph(
        [
            helper.make_node("OptionalHasElement", ["spacing"], ["has_spacing"]),
            helper.make_node("If", ["has_spacing"], ["logits"], **branches),
        ],
        "freqseg",
        [_declare_batch("images", network.graph.input[0]), helper.make_value_info("spacing", spacing_type)],
        [_declare_batch("logits", network.graph.output[0])],
        [tensor for graph in (network_graph, *stage_graphs) for tensor in graph.initializer],
    )
    return helper.make_model(graph, ir_version=network.ir_version, opset_imports=network.opset_import)


def _declare_tensor(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def _declare_batch(name: str, template: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Declare a tensor with the rank and channel count of `template`, and any other sizes."""
    _, channels, *spatial = template.type.tensor_type.shape.dim
    shape = ["batch", channels.dim_value, *("slices", "rows", "columns")[-len(spatial) :]]
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
