"""Let ONNX Runtime drop a tied embedding's pages once it has packed them for the output layer.

It maps each stored weight, packs those of products into memory of its own, and unmaps one that has
no other use. So the product gets a second name for the table's bytes, and of the table under its
first name, only the rows that are looked up are ever read.
"""

from __future__ import annotations

from pathlib import Path


def name_tied_tables_twice(path: Path) -> None:
    """Edit an ONNX file whose weights are in a file of their own. That one doesn't change."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    nodes, weights = model.graph.node, model.graph.initializer
    looked_up = {node.input[0] for node in nodes if node.op_type == "Gather"}
    tables = {each.name: each for each in weights if each.name in looked_up and each.external_data}
    products = [x for x in nodes if x.op_type == "FusedMatMul" and x.input[1] in tables]
    for name in dict.fromkeys(node.input[1] for node in products):
        weights.append(tables[name])
        weights[-1].name += ".packed"
    for node in products:
        node.input[1] += ".packed"
    if products:
        path.write_bytes(model.SerializeToString())
