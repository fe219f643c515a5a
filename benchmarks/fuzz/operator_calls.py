"""Random operator calls as Python expressions, and inputs for them at the values that break things.

In a template, `{a;b}` is a choice. `x` and `y` are matrices of the call's dtype, `m` is a mask of
their shape, `keep` a mask of their rows, `i` holds row numbers from either end, `j` row numbers
from 0, and `g` a column number for each element.
"""

import random
import re
from dataclasses import dataclass

import torch

COLUMNS = 6
FLOATS = [torch.float32] * 5 + [torch.float64]
INTEGERS = [torch.int64] * 4 + [torch.int32, torch.uint8, torch.int8, torch.int16]
NUMBERS = FLOATS + INTEGERS
ANY = [*NUMBERS, torch.bool, torch.bool]

SHORTHANDS = {
    "DIM": "{0;1;-1}",
    "AXES": "{;0;1;0, keepdim=True;-1, keepdim=True;(0, 1)}",
    "ROWS": "{x;x[keep];x[keep];x[keep];x[:0]}",
    "SOME": "{x[m];x[x > 100]}",
    "IMAGE": "x[None, None]",
    "NEAREST": "mode={'nearest';'nearest-exact'}",
}

TEMPLATES = [
    (ANY, """
        ROWS.{sum;any;all}(AXES)
        ROWS.{prod;count_nonzero}({;0;1})
        SOME.{sum;any;all;prod;count_nonzero}()
        ROWS.cumsum(DIM)
        x.{amax;amin}(AXES)
        x.{max;min}({;0;1})
        x[keep].{amax;amin}(1)
        x.{cummax;cummin}(DIM)
        x.sort(dim=DIM, stable=True, descending={True;False})
        x.flatten().argsort(stable=True)
        x[keep].sort(dim=0, stable=True)
        x.sort(DIM).values
        x {==;!=;<;<=;>;>=} {y;0;1;0.5;x[:1]}
        torch.{maximum;minimum;logical_and;logical_or;logical_xor}(x, y)
        torch.where(m, x, {y;0;1;0.5})
        x.masked_fill(m, {0;1})
        x {+;*} y
        x.{bool;float;double;logical_not}()
        x[{i;j;m;keep;i, 0;i[:, None], g[0];:, g[0];keep, 1:;::2;-2:;1:-9}]
        x.index_select(0, j)
        x.gather(1, g)
        x.nonzero()
        x.{flip;roll}({[0];[1]})
        x.{tril;triu}({;1;-1})
        torch.cat([x[keep], {y;y[~keep];y[:0]}])
        x[keep].{repeat(2, 1);t();flatten();unsqueeze(1);flip(0)}
        F.pad({x;x[keep]}, {(1, 2);(0, 0, 1, 0);(-1, 1)}, value={0;1})
        x.index_put((i,), y[0], accumulate={True;False})
        x.index_put((m,), y[0, 0])
        x.index_fill(0, i, 1)
        x.masked_scatter(m, y)
        x.scatter(1, g, 1)
    """),
    (NUMBERS, """
        x {+;-;*;/} {y;3;-2;0.5;255}
        x {//;%} {y;y;3;-3;7;1000}
        torch.div(x, {y;3;-7}, rounding_mode={'floor';'trunc'})
        torch.fmod(x, {y;3;-7})
        {7;100} {-;//;%} x
        x ** {0;1;2;3}
        x.{abs;neg;sign;relu;square;floor;ceil;round;trunc}()
        x.clamp({0;-1, 1;max=3;0, 255;3, 1;y;max=y;0.5})
        x.{argmax;argmin}({;0;1})
        x.topk({1;3}, 1, largest={True;False}).values
        x.{median;mode}(DIM).values
        x.kthvalue(2, 1).values
        {x;x[m].float()}.median()
        ROWS.cumprod(DIM)
        x.diff(dim=DIM)
        x @ {y.T;y[0]}
        x[keep].T @ y[keep]
        torch.einsum({'ij,kj->ik';'ij,ij->i'}, x, y)
        x.scatter_add(1, g, y)
        x.scatter_reduce(1, g, y, {'sum';'amax';'amin';'mean'}, include_self={True;False})
        x.index_add(0, j, y[j])
        x.index_add(0, keep.nonzero()[:, 0], y[keep])
        {x;x[m]}.unique(return_inverse=True, return_counts=True)
        x.flatten().unique_consecutive(return_counts=True)
        torch.isin(x, y[0])
        torch.searchsorted(y.sort().values, x, right={True;False})
        torch.bucketize(x, torch.tensor([-1, 0, 1, 128]), right={True;False})
        x.aminmax(dim=DIM)
    """),
    (INTEGERS, """
        x {&;|;^} {y;1;127}
        ~x
        x {<<;>>} {1;4;g}
        x.to(torch.{uint8;int8;int16;int32})
        x {+;-;*} g
        x {//;%} (g + 1)
        (x % 7) ** g
        2 ** (g * 5)
        torch.gcd(x, y)
        (x // 10) % 10 + x
        (x // 2 {+;-} y // 2) {// 2;> 0;== 1}
        x {==;<;>=} 16777217
        F.pad(x.long(), (1, 1), value=123456789)
        (x.long() // 2 + 1).clamp({-123456789, 123456789;0;-5, 5;max=100})
        torch.where({m;~m;m & (x > y);x.float() > 0}, x.long(), 123456789) {;- 1}
        torch.arange(x[0, 0].long(), x[0, 0].long() + 3)
        F.one_hot(g, 6)
        torch.bincount({j;g[m]}, minlength={0;4})
        x.repeat_interleave(g[:, 0], 0)
        F.embedding({j;j[:0];g[m] % 2}, x.float())
        x.float().mean(AXES)
    """),
    (FLOATS, """
        ROWS.{mean;nansum;nanmean;var;std}(AXES)
        SOME.{mean;norm;var;std;logsumexp(0).neg;softmax(0).sum}()
        ROWS.{logsumexp;softmax;log_softmax;logcumsumexp}(DIM)
        ROWS.norm({1;2;3;0}, DIM)
        x.norm({inf;-inf;0.5}, DIM)
        x.{var;std}(DIM, correction=0)
        x.{exp;expm1;sigmoid;tanh;erf;erfc;sin;cos;atan;asinh;sinh;cosh;frac;reciprocal}()
        x.abs().{sqrt;rsqrt;log;log2;log10;log1p}()
        x.{sqrt;log}()
        x.clamp(-1, 1).{acos;asin;atanh}()
        x ** {0.5;-1;-2;g}
        x.abs() ** {1.5;0.45;y.clamp(-2, 2)}
        {2;10} ** x.clamp(-9, 9)
        x.clamp(-1e9, 1e9).{long;int;round().long;floor().long}()
        x.clamp(0, 255).to(torch.uint8){;.float()}
        (x / {255;3;0.1;y}).{floor;round;ceil}()
        x / {255;10} {>;>=;==} 0.5
        x {//;%} {0.5;0.1;-1.5}
        x.round(decimals={1;-1})
        torch.{atan2;hypot;logaddexp;copysign;xlogy;isclose}(x, y)
        torch.lerp(x, y, {0.0;0.3;1.0})
        (x / y).{nan_to_num(0, 1, -1);isnan();isinf();isfinite()}
        F.{relu6;elu;selu;celu;gelu;silu;mish;softplus;softsign;logsigmoid;leaky_relu}(x)
        F.{hardtanh;hardswish;hardsigmoid;hardshrink;softshrink;tanhshrink;glu}(x)
        F.gelu(x, approximate='tanh')
        F.softplus(x, {2;0.5}, {20;1})
        F.threshold(x, {0;0.5;1}, -1)
        F.normalize({x;x[keep]}, {1;2}, DIM)
        F.{cosine_similarity;pairwise_distance}(x, y)
        torch.cdist(x, y, {1;2})
        F.{layer_norm;rms_norm}({x;x[keep]}, [6], eps=0.1)
        F.group_norm(x[:, None].repeat(1, 2, 1), {1;2}, eps=0.1)
        F.instance_norm(x[None], eps=0.1)
        F.linear(x[keep], y, y[:, 0])
        x.masked_fill({m;keep[:, None]}, {-inf;-1e9;torch.finfo().min}).{softmax;logsumexp}(1)
        x.masked_fill(m, -inf).softmax(1).nan_to_num()
        x.masked_fill(m, -inf).{amax(1);argmax(1);exp();sigmoid()}
        attend(x.tanh(){[None];[None, None]}, {keep[:, None] & keep;keep[None];keep[:, None]})
        attend(IMAGE.tanh(), torch.where({keep[:, None] & keep;keep[None]}, 0, -inf).to(x.dtype))
        attend(IMAGE.tanh(), torch.where(keep[None], 0, torch.finfo().min).to(x.dtype))
        F.{mse_loss;l1_loss;smooth_l1_loss;huber_loss}(x[keep], y[keep], reduction={'mean';'sum'})
        F.cross_entropy({x, g[:, 0];x[keep], g[keep, 0]}, ignore_index={-100;0})
        F.binary_cross_entropy_with_logits(x, m.to(x.dtype), reduction='none')
        F.max_pool2d(IMAGE, {2;3}, {1;2}, 1, ceil_mode={True;False}, return_indices={True;False})
        F.avg_pool2d(IMAGE, {2;3}, {1;2}, 1, {True;False}, {True;False})
        F.adaptive_{avg;max}_pool2d(IMAGE, {1;2;(3, 4)})
        F.conv1d(x[{:;keep}][:, None], torch.eye(3, dtype=x.dtype)[:, None], padding=1)
        F.pad(x[None], (2, 1), {'reflect';'replicate';'circular'})
        F.interpolate(x.T[None], {3;14;41;82}, NEAREST)
        F.interpolate(IMAGE, {(41, 74);(3, 4);(x.shape[0] * 3 + 1, 9)}, NEAREST)
        F.interpolate(IMAGE{;[None].repeat(1, 1, 3, 1, 1)}, None, {2;3;0.7;1.1;1.5;2.3}, NEAREST)
        F.interpolate(IMAGE, {(5, 9);1;None, 2}, mode={'bilinear';'bicubic';'area'})
        F.interpolate(IMAGE, {(5, 9);1;None, 2}, mode='bilinear', align_corners=True)
        sample(IMAGE, y, {'nearest';'bilinear'}, {'zeros';'border';'reflection'}, {True;False})
        x.quantile({0.0;0.5;0.9}, DIM)
        x.histc(4, {0, 0;-1, 1;0, 255})
    """),
]  # fmt: skip


def attend(q, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)


def sample(image, points, *options):
    grid = points.clamp(-2, 2).reshape(1, -1, 3, 2)
    return torch.nn.functional.grid_sample(image, grid, *options)


NAMES = {"torch": torch, "F": torch.nn.functional, "inf": torch.inf}
NAMES |= {"attend": attend, "sample": sample}


@dataclass(frozen=True)
class Call:
    expression: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.expression}  # {self.dtype}"

    @property
    def inputs(self):
        return sorted(set(re.findall(r"(?<![\w'])(x|y|m|keep|i|j|g)(?![\w'])", self.expression)))

    def __call__(self, *tensors):
        function = eval(f"lambda {', '.join(self.inputs)}: {self.expression}", NAMES)
        result = function(*tensors)
        return list(result) if isinstance(result, tuple) else [result]


def random_calls(rng: random.Random, pattern=""):
    """Yield calls for ever. Each template that matches `pattern` comes up once in a round."""
    templates = [
        (dtypes, line.strip())
        for dtypes, lines in TEMPLATES
        for line in lines.strip().splitlines()
        if re.search(pattern, line)
    ]
    while templates:
        for dtypes, text in rng.sample(templates, len(templates)):
            text = re.sub("|".join(SHORTHANDS), lambda name: SHORTHANDS[name[0]], text)
            text = re.sub(r"\{(.*?)\}", lambda choices: rng.choice(choices[1].split(";")), text)
            yield Call(text, rng.choice(dtypes))


def _floats(rng):
    """Return a function that draws one number, of a kind that is chosen here."""
    return rng.choice([
        lambda: rng.gauss(0, 1),
        lambda: rng.gauss(0, 30),
        lambda: rng.gauss(0, 1e-9),
        lambda: rng.randint(0, 255),
        lambda: rng.randint(-6, 6) / 2,
        lambda: rng.choice([0, 0, 1, -1, 0.5, 3, -3, 6, 20, 127.5, 255]),
    ])  # fmt: skip


def _integers(rng, bits):
    top = 2 ** (bits - 1) - 1
    base = rng.randint(-top // 2, top // 2)
    return rng.choice([
        lambda: rng.randint(-3, 3),
        lambda: rng.randint(1, 255),
        lambda: rng.randint(-30000, 30000),
        lambda: rng.randint(-top, top) >> rng.choice([0, 4, 6]),
        lambda: base + rng.randint(0, 3),
        lambda: rng.choice([1, -1, 2, 1000, 2**24, 2**24 + 1, -(2**24) - 1, top, -top]),
    ])  # fmt: skip


def _matrix(rng, rows, dtype, integer_bits):
    if dtype is torch.bool:
        share = rng.choice([0, 0.3, 0.7, 1])
        return torch.tensor([[rng.random() < share for _ in range(COLUMNS)] for _ in range(rows)])
    draw = _floats(rng) if dtype.is_floating_point else _integers(rng, integer_bits)
    values = [[draw() for _ in range(COLUMNS)] for _ in range(rows)]
    for row in rng.sample(range(rows), rng.choice([0, 0, 1, rows])):
        values[row] = [rng.choice([0, draw()])] * COLUMNS
    return torch.tensor(values).to(dtype)


def random_inputs(rng: random.Random, call, rows, integer_bits):
    def indices(low, high, *shape):
        count = torch.Size(shape).numel()
        return torch.tensor([rng.randrange(low, high) for _ in range(count)]).reshape(shape)

    makers = {
        "x": lambda: _matrix(rng, rows, call.dtype, integer_bits),
        "m": lambda: _matrix(rng, rows, torch.bool, integer_bits),
        "keep": lambda: _matrix(rng, rows, torch.bool, integer_bits)[:, 0].clone(),
        "i": lambda: indices(-rows, rows, 4),
        "j": lambda: indices(0, rows, 4),
        "g": lambda: indices(0, COLUMNS, rows, COLUMNS),
    }
    return [makers.get(name, makers["x"])() for name in call.inputs]
