"""How the time to trace and edit grows from 1,000 to 10,000 operations.

    python benchmarks/graph_scaling.py [--sizes 1000 10000] [--repeats 3]

The model is ten blocks of tensor operations. Every hundredth operation is edited, so a tenfold
graph gets tenfold edits, and linear growth is a ratio of 10. Times are the least CPU time of the
repeats, at one thread. `torch.fx.symbolic_trace` is the peer.
"""

import argparse
import gc
import time

import torch
from torch import nn

from mmrewrite.graph import trace_module

BLOCKS = 10


class Block(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.steps = operations // 5

    def forward(self, x):
        for step in range(self.steps):
            y = torch.tanh(x) if step % 20 == 0 else torch.sin(x)
            x = (x + y.mul_(0.5)).view(-1, 4) * 0.9
        return x


def edit(graph):
    for call in graph.get_function_by_type(torch.tanh):
        new = graph.insert_function(torch.sigmoid, *call.inputs)
        graph.replace_node({call.outputs[0]: new})


def measure(operations):
    model = nn.Sequential(*(Block(operations // BLOCKS) for _ in range(BLOCKS)))
    x, seconds = torch.randn(2, 4), {}

    def timed(name, function, *args):
        gc.collect()
        start = time.process_time()
        result = function(*args)
        seconds[name] = time.process_time() - start
        return result

    timed("torch.fx.symbolic_trace", torch.fx.symbolic_trace, model)
    traced = timed("trace_module", trace_module, model, x)
    flat = timed("flatten", traced.flatten)
    assert len(flat.graph.exprs()) == operations
    timed("search and edit", edit, flat.graph)
    timed("compile and first call", lambda: (flat.graph.compile(), flat(x)))
    assert flat.graph.get_function_by_type(torch.sigmoid).as_count() == operations // 100
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 10000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all that torch has imported
    runs = [[measure(size) for size in args.sizes] for _ in range(args.repeats)]
    print(f"{'':26}{args.sizes[0]:>10,}{args.sizes[1]:>10,}{'ratio':>8}")
    for name in runs[0][0]:
        small, large = (min(run[index][name] for run in runs) for index in (0, 1))
        print(f"{name:26}{small * 1000:7.0f} ms{large * 1000:7.0f} ms{large / small:8.1f}")


if __name__ == "__main__":
    main()
