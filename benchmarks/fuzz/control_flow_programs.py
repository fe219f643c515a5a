"""Random functions in the subset of docs/control-flow.md, as source text, and inputs for them.

A function takes a matrix `x` and integers `k`, both of dynamic length. Its variables keep their
kinds: vectors `a` and `b`, a matrix `y` whose rows come and go, integers `n` and `j`, floats `t`
and `u`, a flag `f`, a list `rows` of vectors, a list `ns` of integers, a dict `state`, a list
`found` of (float, vector, list of integers), and an object `bag` that holds a set. `total` starts
as a number and may become a vector, and `last` is None or a pair of a vector and an integer.

In a template, `<a;b>` is a choice and a word in capitals is a further template. Values are
multiples of 1/4 and thresholds are not, so that rounding doesn't decide a branch.
"""

import random
import re

import torch

COLUMNS = 3

GRAMMAR = {
    "V": "a;b",
    "N": "n;j",
    "T": "t;u",
    "LIMIT": "-1.3;-0.1;0.1;0.7;2.3",
    "ORDER": ".lt.;.gt.;.le.;.ge.",
    "VECTOR": """V * 0.5 + V; V - V; -V; V.flip(0); V.abs() - 1; V.clamp(-2, 2); V * 0.5 + T;
        V + N; x[N % x.shape[0]] * 1; x[-1] * 0.5; y.sum(0); torch.maximum(V, x[0]);
        rows[-1] * 0.5; state['v'] + 1; (V + 1 if TEST else V * 0.5); torch.stack(rows).amax(0);
        V.roll(1) * 0.5; torch.tensor([1.0, -2.0, 0.5]); torch.zeros(3);
        [a, b, x[0]][N % 3] * 1; halve(V, N); sum(r * 0.5 for r in y) + V;
        torch.stack([r - V for r in x]).amin(0); rows[N % len(rows)] * 1; V * 0.5 + total;
        V * f; torch.cat(rows)[-3:] * 1; x[:N % 3].sum(0); ITEM[1] * 1; bag.v * 0.5;
        (V * 1 if last is None else last[0] * 0.5); blend(V, last);
        V.sort(descending=x.shape[0] .gt. 2)[0]""",
    "ITEM": """found[<0;-1>]; found[N % len(found)]; <min;max>(found, key=KEY);
        sorted(found, key=KEY)[0]""",
    "KEY": "lambda p: <p[0];p[1][0];len(p[2]);(len(p[2]), -p[0]);p[2]>",
    "INTEGER": """N + 1; N - 2; (N * 3 + N) % 7; N // 2; -N; k[<0;-1>].item(); x.shape[0];
        len(rows); y.shape[0]; <min;max>(N, <N;2>); abs(N); int((V .gt. 0).sum()); ns[-1];
        <sum;len;max>(ns) % 9; (N if TEST else 3); 0; 2; state['n'] + 1; f + f; N + f; int(T);
        N % -3; ns[N % len(ns)]; sum(e .gt. 1 for e in k.tolist());
        len([e for e in ns if e ORDER 1]); (N or 2); (N and N); (1, -2, 4)[N % 3];
        len(found); ITEM[2][-1]; (last[1] if last else 5)""",
    "FLOAT": """T / 2 + N; T * 0.5 - T; V[<0;2>].item(); float(V.max()); -T; N / 4;
        <min;max>(T, 1.5); abs(T) - 1; (T if TEST else 0.25); 0.75; ITEM[0]""",
    "TEST": """V.<sum;max;min>() ORDER LIMIT; V[1] ORDER LIMIT; k[<0;-1>] ORDER 2;
        T ORDER LIMIT; N ORDER <N;0;2>; N % <2;3> == 0; f; (V ORDER LIMIT).<any;all>();
        x.shape[0] <% 2;.gt. 2;== 1>; y.shape[0] .gt. 2; len(<rows;ns>) .gt. 2; N in (0, 3);
        -1 .lt. N .le. 2; k[0] == k[-1]; N; N in ns; <any;all>(r.sum() ORDER LIMIT for r in x);
        y.shape == x.shape; f == (N .gt. 0); last is None; len(found) .gt. 2""",
    "CONDITION": "TEST; TEST; TEST; (TEST) and (TEST); (TEST) or (TEST); not (TEST)",
    "SIMPLE": """V = VECTOR; V = VECTOR; V = VECTOR; N = INTEGER; N = INTEGER; T = FLOAT;
        T = FLOAT; f = bool(TEST); a, b = b * 1, a * 1; n, j = j, n; V.mul_(-1); V += 0.5;
        V[<0;1>] = <T;N;1.0>; rows.append(V * 1); rows.append(VECTOR); ns.append(N);
        rows = [V * 1] + rows; y = torch.cat([y, V[None]])[-6:]; y = y[y[:, 0] ORDER LIMIT];
        y = y[1:]; y = y * 0.5 + V; y = x * 1; state['v'] = VECTOR; state['n'] = INTEGER;
        total = total * 0.5 + V; V = V; ns += [N, 1]; ns = ns[-2:]; ns.reverse();
        ns.insert(0, N); rows = [V * 1]; rows.extend(x.unbind()); f = not f; state['v'].add_(1);
        y[:, 0] = T; state = {'v': V * 1, 'n': N}; APPEND; APPEND; RECORDS; RECORDS; RECORDS""",
    "APPEND": """rows.append(V * 1); ns.append(N); found.append((T, V * 1, [N]));
        found.append((T * 0.5, V + 1, [*ITEM[2], N]))""",
    "RECORDS": """last = V * 1, N; last = V - 1, N; last = None; bag = Bag(v=V * 1); bag.v = V + 1;
        found = sorted(found, key=KEY, reverse=<True;False>)[:3]; found.sort(key=KEY);
        found = [p for p in found if p[0] ORDER LIMIT] or found; found[-1] = (T, V * 1, [N, 1]);
        f = x.shape[0] <% 2 == 0;.gt. 1>""",
    # A loop's head, and a statement that uses its item.
    "LOOP": """for i# in range(N % 4): | N = N + i#;
        for i# in range(x.shape[0]): | V = V * 0.5 + x[i#];
        for i# in range(<2;3;6>): | N = (N + i#) % 5; for r# in x: | V = V * 0.5 + r#;
        for r# in y * 1: | V = V * 0.5 - r#; for e# in k.tolist(): | N = (N + e#) % 11;
        for i#, r# in enumerate(x): | V = r# * i#; for r#, e# in zip(x, k): | V = r# + e#;
        for r# in reversed(x.unbind()): | V = V * 0.5 + r#;
        for p# in x.split(2): | V = p#.sum(0);
        for i# in range(k[0].item(), 0, -2): | T = T / 2 + i#;
        for s# in (0.5, -1.0): | V = V * s#; while c# .lt. 4 and (TEST): | c# += 1;
        while c# .lt. N % 5: | c# += 1; for p#, q#, r# in x: | V = V * 0.5 + (p# - q#) * r#;
        for p#, q#, r# in found[:3]: | V = V * 0.5 + q# * r#[0]""",
    "RESULT": """a, b, y, a * 0 + t, a * 0 + u, torch.tensor([n, j, state['n']]), state['v'],
        torch.stack(rows), torch.tensor(ns), a * f + total, bag.v, blend(a, last),
        torch.stack([p[1] + p[0] + sum(p[2]) for p in found])""",
}
START = """a, b, y = x[0] * 1, x[-1] * 2, x * 1
n, j, t, u, f, total = 1, 0, 0.5, -1.0, False, 0
rows, ns, state = [x[0] * 3], [2], {'v': x[0] - 1, 'n': 0}
found, last, bag = [(0.5, x[0] + 1, [1])], None, Bag(v=x[0] * 1)"""
HEADER = """import torch


def halve(v, n):
    if v.sum() < 0.1 or n > 2:
        return -v
    return v * 0.5


def blend(v, pair):
    return v * 1 if pair is None else v * 0.5 + pair[0] + pair[1]


class Bag:
    def __init__(self, **fields):
        vars(self).update(fields, names=set(fields))


def function(x, k):"""
_RELATIONS = {".lt.": "<", ".gt.": ">", ".le.": "<=", ".ge.": ">="}


def expand(text, chance):
    def choose(options):
        parts = re.split(r";(?![^<]*>)", options)
        return expand(" ".join(chance.choice(parts).split()), chance)

    text = re.sub(r"<([^<>]*)>", lambda match: chance.choice(match[1].split(";")), text)
    return re.sub(r"\b[A-Z]+\b", lambda match: choose(GRAMMAR[match[0]]), text)


class Writer:
    """Writes about `size` statements."""

    def __init__(self, chance, size):
        self.chance, self.left = chance, size

    def block(self, depth, in_loop):
        lines = self.statement(depth, in_loop)
        while self.left > 0 and (not depth or self.chance.random() < 0.5):
            lines += self.statement(depth, in_loop)
        return lines

    def statement(self, depth, in_loop):
        self.left -= 1
        kinds = [self.simple] * (1 + 2 * depth)
        if depth < 3 and self.left > 0:
            kinds += [self.branch, self.branch, self.loop, self.nested_append]
            kinds += [self.jump] * (depth > 0)
        return self.chance.choice(kinds)(depth + 1, in_loop)

    def simple(self, depth, in_loop):
        return [expand("SIMPLE", self.chance)]

    def branch(self, depth, in_loop):
        heads = ["if CONDITION:", *self.chance.choice([[], ["else:"], ["elif CONDITION:"]])]
        sides = ([expand(h, self.chance), *indented(self.block(depth, in_loop))] for h in heads)
        return [line for side in sides for line in side]

    def nested_append(self, depth, in_loop):
        lines = ["if CONDITION:", *indented(["if TEST:", *indented(["APPEND"])])]
        return [expand(line, self.chance) for line in lines]

    def jump(self, depth, in_loop):
        word = self.chance.choice(["return RESULT"] + ["break", "continue"] * 2 * in_loop)
        return [expand(line, self.chance) for line in ("if CONDITION:", *indented([word]))]

    def loop(self, depth, in_loop):
        head, first = expand("LOOP", self.chance).replace("#", str(depth)).split(" | ")
        counter = [f"c{depth} = 0"] * head.startswith("while")
        lines = [*counter, head, *indented([first, *self.block(depth, True)])]
        has_else = self.chance.random() < 0.15
        return lines + ["else:", *indented(self.simple(depth, in_loop))] * has_else


def indented(lines):
    return [f"    {line}" for line in lines]


def program(seed, size=8):
    """The source of a module that defines `function(x, k)`."""
    chance = random.Random(seed)
    body = [*START.splitlines(), *Writer(chance, size).block(0, False)]
    body.append(expand("return RESULT", chance))
    text = "\n".join([HEADER, *indented(body), ""])
    return re.sub(r"\.[lg][te]\.", lambda match: _RELATIONS[match[0]], text)


def inputs(seed, count=30):
    """Pairs of `x` and `k`. The first is the example; the rest come in no order of size."""
    chance = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=chance)

    lengths = [(3, 4), *integers(1, 6, count - 1, 2).tolist()]
    return [
        (integers(-8, 8, m, COLUMNS) / 4 + integers(-1, 1), integers(-3, 6, n)) for m, n in lengths
    ]
