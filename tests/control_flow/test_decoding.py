"""Searches and decoding loops as people write them: lists of records, optional state, and flags."""

import copy
import dataclasses
import heapq
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

import mmrewrite

CASES = []
BLANK = END = 0
START = 1
torch.manual_seed(0)
FRAMES = [2 * randn(t, 4) + shift for t, shift in ((5, 0), (1, 0), (2, -3), (8, 1), (4, 3), (7, 0))]
FRAMES += [torch.full((3, 4), -9.0), torch.full((3, 4), 9.0)]


class Model(nn.Module):
    """Has layers for any case. `body` is its forward."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(1)
        self.embed, self.out = nn.Embedding(4, 4), nn.Linear(4, 4)
        self.gru, self.lstm = nn.GRUCell(4, 4), nn.LSTMCell(4, 4)
        self.rnn = nn.LSTM(4, 4)
        self.out.weight.data *= 4
        self.body = body

    def forward(self, x):
        return self.body(self, x)

    def step(self, token, state):
        state = self.gru(self.embed(token), state)
        return self.out(state).log_softmax(-1), state


def quick(body):
    CASES.append(pytest.param(body, id=body.__name__))
    return body


def slow(body):
    CASES.append(pytest.param(body, id=body.__name__, marks=pytest.mark.slow))
    return body


# Lists of tuples, dicts and objects


@quick
def best_pair(self, x):
    found = []
    for index, row in enumerate(x):
        if row[0] > 0:
            found.append((row[1].item(), index, row[row > 0]))
    if not found:
        return x[0], -1
    _, index, row = max(found, key=lambda item: item[0])
    return torch.cat([row, found[0][2], found[-1][2]]), index


@quick
def sorted_dicts(self, x):
    found = [{"kind": "box", "label": int(r.argmax()), "box": r} for r in x if r.sum() > -3]
    found.sort(key=lambda item: item["label"], reverse=True)
    return torch.stack([item["box"] for item in found[:3]]) if found else x[:0]


@slow
def sorted_without_a_key(self, x):
    pairs = sorted(
        (int(row[0] > 0), (row > 1).nonzero()[:, 0].tolist(), i) for i, row in enumerate(x)
    )
    flags, _, places = zip(*pairs)  # noqa: B905
    return torch.tensor(flags), torch.tensor(places), min(pairs)[2]


@slow
def extends_an_item_under_a_branch(self, x):
    paths = [(0.0, [START])]
    for t, row in enumerate(x):
        if row[0] > 0:
            paths.append((row[1].item(), [*paths[t % len(paths)][1], t]))
    return tensor(max(paths)[1])


@slow
def least_or_default(self, x):
    found = [(row, row[0]) for row in x if row[0] > 1]
    return min(found, key=lambda pair: pair[1], default=(x[0] * 0, x[0, 0]))


@slow
def fixed_list_by_data(self, x):
    options = [(x[0, n].item(), x * n) for n in range(3)]
    options.sort(key=lambda pair: -pair[0])
    return options[0][1], min(options, key=lambda pair: abs(pair[0]))[1]


@slow
def edits_a_list(self, x):
    stack = [(0, x[0])]
    for index, row in enumerate(x):
        if row[0] > 1 and len(stack) > 1:
            stack.pop()
        elif row[1] > 0:
            stack[-1] = (index, stack[-1][1] + row)
        else:
            stack.insert(1, (index, row))
    return torch.tensor([n for n, _ in stack]), torch.stack([row for _, row in stack])


@quick
def unpacks_boxes(self, x):
    boxes, total = [], 0
    for x1, y1, x2, y2 in x:
        total = total + (x2 - x1) * (y2 - y1)
        if x2 > x1:
            boxes.append([x1, y1, x2 - x1, y2 - y1])
    return total, torch.tensor(boxes).reshape(-1, 4)


@slow
def unpacks_numbers(self, x):
    image, means = torch.arange(64.0).view(8, 8), []
    for index, (x1, y1, x2, y2) in enumerate(x.abs().long().clamp(max=3).tolist()):
        means.append((image[y1 : y2 + 4, x1 : x2 + 4].mean().item(), index))
    return torch.tensor(means)


@slow
def crops_by_tensors(self, x):
    image = torch.arange(64.0).view(8, 8)
    boxes = x.abs().long().clamp(max=3)
    return torch.stack([image[y1 : y2 + 4, x1 : x2 + 4].mean() for x1, y1, x2, y2 in boxes])


# Beam searches


@slow
def beams_of_token_lists(self, x):
    beams, finished = [([START], 0.0, x.mean(0))], []
    for _ in range(len(x)):
        candidates = []
        for tokens, score, state in beams:
            scores, state = self.step(tensor(tokens[-1]), state)
            values, words = scores.topk(2)
            for value, word in zip(values.tolist(), words.tolist(), strict=True):
                candidates.append((tokens + [word], score + value, state))  # noqa: RUF005
        beams = []
        for candidate in sorted(candidates, key=lambda c: c[1], reverse=True)[:2]:
            if candidate[0][-1] == END:
                finished.append(candidate)
            else:
                beams.append(candidate)
        if not beams:
            break
    best = max(finished or beams, key=lambda c: c[1] / len(c[0]))
    return tensor(best[0]), best[1]


@slow
def beams_over_a_table(self, x):
    sequences = [[[], 0.0]]
    for row in x.log_softmax(1):
        candidates = []
        for i in range(len(sequences)):
            sequence, score = sequences[i]
            for j in range(len(row)):
                candidates.append([[*sequence, j], score - row[j] * (1 + len(sequence) / 7)])
        sequences = sorted(candidates, key=lambda pair: pair[1])[:3]
    return tensor(sequences[0][0]), sequences[0][1]


@dataclasses.dataclass
class Hypothesis:
    tokens: torch.Tensor
    score: float
    state: torch.Tensor
    done: bool = False

    def extended(self, word, value, state):
        tokens = torch.cat([self.tokens, word[None]])
        return Hypothesis(tokens, self.score + value.item(), state, bool(word == END))


@slow
def beams_of_objects(self, x):
    beams, length = [Hypothesis(tensor([START]), 0.0, x[0])], 0
    while length < len(x) and not all(beam.done for beam in beams):
        grown = []
        for beam in beams:
            if beam.done:
                grown.append(beam)
                continue
            scores, state = self.step(beam.tokens[-1], beam.state)
            top = scores.topk(2)
            grown.extend(beam.extended(top.indices[k], top.values[k], state) for k in range(2))
        beams = heapq.nlargest(2, grown, key=lambda beam: beam.score)
        length += 1
    return beams[0].tokens, beams[0].score


Beam = namedtuple("Beam", "score tokens state")


@slow
def beams_that_start_with_no_state(self, x):
    beams = [Beam(0, [START], None)]
    for frame in x:
        grown = []
        for beam in beams:
            state = self.lstm(self.embed(tensor(beam.tokens[-1])) + frame, beam.state)
            values, words = self.out(state[0]).log_softmax(0).topk(2)
            grown += [
                Beam(beam.score + values[k], [*beam.tokens, int(words[k])], state) for k in range(2)
            ]
        beams = sorted(grown, key=lambda beam: -beam.score)[:2]
    return tensor(beams[0].tokens[1:]), beams[0].score


# Transducers and CTC


@quick
def state_that_may_stay_none(self, x):
    state = None
    for frame in x:
        if frame[0] > 1:
            state = self.lstm(frame, state)
    if state is None:
        return x[0]
    return state[0] + state[1]


@slow
def transducer(self, x):
    tokens, state, t, emitted = [START], None, 0, 0
    while t < x.shape[0]:
        hidden = self.lstm(self.embed(tensor(tokens[-1])), state)
        word = self.out(torch.tanh(x[t] + hidden[0])).argmax().item()
        if word != BLANK and emitted < 2:
            tokens.append(word)
            state, emitted = hidden, emitted + 1
        else:
            t, emitted = t + 1, 0
    return tensor(tokens[1:], dtype=torch.long)


@dataclasses.dataclass
class Decoded:
    score: float = 0.0
    tokens: list = dataclasses.field(default_factory=list)
    times: list = dataclasses.field(default_factory=list)
    state: tuple | None = None


@slow
def transducer_with_state_on_an_object(self, x):
    result = Decoded()
    for t in range(x.size(0)):
        last = result.tokens[-1] if result.tokens else START
        hidden = self.lstm(self.embed(tensor(last)), result.state)
        value, word = self.out(torch.tanh(x[t] + hidden[0])).log_softmax(0).max(0)
        if word != BLANK:
            result.tokens.append(int(word))
            result.times.append(t)
            result.score += float(value)
            result.state = hidden
    return tensor(result.tokens, dtype=torch.long), tensor(result.times).long(), result.score


@slow
def state_on_the_model(self, x):
    self.hidden, outputs = None, []
    for frame in x:
        if frame[0] > 0:
            output, self.hidden = self.rnn(frame[None], self.hidden)
            outputs.append(output)
    self.hidden = None
    return torch.cat(outputs) if outputs else x[:0]


@slow
def states_of_two_layers(self, x):
    states = [None, None]
    for frame in x:
        if frame[1] > 0:
            for number, state in enumerate(states):
                states[number] = self.lstm(frame, state)
                frame = states[number][0]
    return x[0] if states[1] is None else states[1][1]


class Detector(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return self.best(x[x[:, 0] > 1])

    def best(self, kept):
        if len(kept) == 0:
            return None
        return kept[kept[:, 0].argmax()], len(kept)


DETECTOR = Detector()


@quick
def helper_may_return_none(self, x):
    found = DETECTOR(x)
    if found is None:
        return x[0] * 0
    row, count = found
    return row * count


def _advanced(self, frame, state):
    hidden = self.lstm(frame, state)
    if hidden[0].sum() < 0:
        return frame, state
    return hidden[0], hidden


@slow
def state_through_a_helper(self, x):
    state, outputs = None, []
    for frame in x:
        output, state = _advanced(self, frame, state)
        outputs.append(output)
    return torch.stack(outputs)


def _remember(cache, row):
    if row[0] > 0:
        cache["last"] = row


@slow
def helper_fills_a_dict(self, x):
    cache = {"last": None}
    for row in x:
        _remember(cache, row)
    return -x[0] if cache["last"] is None else cache["last"]


@slow
def appends_to_each_of_a_batch(self, x):
    hypotheses = [[] for _ in range(len(x))]
    for t in range(2):
        for b, word in enumerate(x[:, 2 * t : 2 * t + 2].argmax(1).tolist()):
            if word != BLANK:
                hypotheses[b].append(word + t)
    return tensor([sum(words) + 10 * len(words) for words in hypotheses])


@slow
def appends_to_a_bucket(self, x):
    buckets = [[], []]
    for row in x:
        buckets[int(row[0] > 0)].append(row[1].item())
    return tensor(buckets[0]), tensor(buckets[1])


@slow
def ctc_with_no_previous(self, x):
    previous, words = None, []
    for t, token in enumerate(x.argmax(1).tolist()):
        if token != BLANK and token != previous:
            words.append((token, t))
        previous = token if token != BLANK else None
    return tensor([w for w, _ in words], dtype=torch.long), tensor([t for _, t in words]).long()


@slow
def ctc_prefixes_are_merged(self, x):
    beams = [([], 1.0)]
    for row in x.softmax(1):
        grown = []
        for prefix, score in beams:
            for token in range(2):
                longer, known = prefix if token == BLANK else [*prefix, token], -1
                for place, (other, _) in enumerate(grown):
                    if other == longer:
                        known = place
                if known >= 0:
                    grown[known] = (longer, grown[known][1] + score * row[token].item())
                else:
                    grown.append((longer, score * row[token].item()))
        beams = sorted(grown, key=lambda beam: -beam[1])[:2]
    return tensor(beams[0][0], dtype=torch.long), beams[0][1]


@slow
def ctc_words(self, x):
    words, word = [], []
    for token in x.argmax(1).tolist():
        if token != BLANK:
            word.append(token)
        elif word:
            words.append(word)
            word = []
    if word:
        words.append(word)
    return tensor([sum(w) for w in words], dtype=torch.long), len(words)


@quick
def best_so_far(self, x):
    best, highest = None, float("-inf")
    for row in x:
        if row.sum() > highest:
            best, highest = row, row.sum()
    assert best is not None
    return best


@slow
def optional_until_it_is_large(self, x):
    total = None
    while total is None or total.abs().sum() < 9:
        total = x[0].abs() + 1 if total is None else total * 2
    return total


@slow
def mode_as_a_string(self, x):
    mode, total = "wait", x[0] * 0
    for row in x:
        if mode == "add":
            total = total + row
        if row[0] > 0:
            mode = "add" if mode == "wait" else "wait"
    return total


# Objects that hold sets


class Instances:
    def __init__(self, **fields):
        vars(self)["names"] = set()
        for name, value in fields.items():
            setattr(self, name, value)

    def __setattr__(self, name, value):
        self.names.add(name)
        vars(self)[name] = value

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        return Instances(**{name: getattr(self, name)[index] for name in self.names})


def _filtered(found):
    if found.scores.max() > 1:
        return found[found.scores > 1]
    return found


@quick
def joins_objects_with_sets(self, x):
    everything = Instances(boxes=x, scores=x[:, 0])
    found = _filtered(everything)
    if found.boxes.sum() > 0:
        found.labels = found.boxes.argmax(1)
    else:
        found.labels = found.boxes.argmin(1)
    return found[:2].boxes, found[:2].labels * (2 if len(found) > 1 else 3)


@slow
def adds_a_field_to_either_object(self, x):
    found = Instances(boxes=x)
    if x[:, 0].max() > 1:
        found = found[x[:, 0] > 1]
        found.labels = found.boxes.argmax(1)
    else:
        found.labels = found.boxes.argmin(1)
    return found[:3].boxes, found[:3].labels


@slow
def adds_a_field_on_one_side(self, x):
    found = Instances(boxes=x)
    if x.sum() > 0:
        found.weights = x[:, :1]
    return found.boxes * found.weights if "weights" in found.names else -found.boxes


@slow
def changes_an_object_on_one_side(self, x):
    first, second = Instances(boxes=x), Instances(boxes=-x)
    if x.sum() > 0:
        first.boxes = x * 2
        chosen = first
    else:
        chosen = second
    return chosen.boxes, first.boxes


# Flags


@quick
def causal_unless_one_token(self, x):
    is_causal = x.shape[0] > 1
    keys = torch.cat([x, -x])[None]
    return F.scaled_dot_product_attention(x[None], keys, keys, is_causal=is_causal)


@slow
def flags_as_arguments(self, x):
    order = x.sort(dim=1, descending=len(x) % 2 == 0).indices
    return order, torch.topk(x, 2, 1, bool(x.sum() > 0))[0]


@quick
def size_is_passed_on_if_odd(self, x):
    x = torch.cat([x, x, x[:1], x]).T[None]
    is_odd, size = False, None
    for length in x.shape[-1:]:
        if length % 4 != 0:
            is_odd = True
            break
    skips = [x, x[..., ::2]]
    x = x[..., ::4]
    for skip in reversed(skips):
        if is_odd:
            size = skip.shape[2:]
        x = skip + F.interpolate(x, size, 2.0 if size is None else None)
    return x


def _mask(length):
    return None if length <= 2 else torch.ones(length, length).tril().bool()


@slow
def mask_from_a_helper(self, x):
    mask = _mask(x.shape[0])
    return F.scaled_dot_product_attention(x[None], x[None], x[None], mask)


@slow
def flag_is_true(self, x):
    is_long = x.shape[0] > 3
    if x.sum() > 0:
        x = x + 1
    return x * 2 if is_long is True else x


def _leaves(value):
    return [torch.as_tensor(leaf).double() for leaf in torch.utils._pytree.tree_leaves(value)]


@pytest.mark.parametrize("body", CASES)
@pytest.mark.every(2)
def test_file_follows_the_model(body, tmp_path):
    model = Model(body).eval().requires_grad_(False)
    mmrewrite.export(model, (FRAMES[0],), work_dir=tmp_path, dynamic_axes=[{0: "n"}], check=False)
    run = mmrewrite.load(tmp_path)
    for x in FRAMES:
        expected = _leaves(copy.deepcopy(model)(x.clone()))
        torch.testing.assert_close(_leaves(run(x)), expected, rtol=1e-4, atol=1e-4)
