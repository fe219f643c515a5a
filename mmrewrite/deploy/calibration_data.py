"""Read `calib_config.data` one sample at a time, with the model's own preprocessing."""

from __future__ import annotations

import itertools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.config import DeployConfig
from mmrewrite.config.calibration import CalibConfig
from mmrewrite.config.documents import open_text
from mmrewrite.core.annotations import signature_of
from mmrewrite.deploy.sources import describe
from mmrewrite.deploy.sources.images import IMAGE_SUFFIXES
from mmrewrite.deploy.sources.inputs import prepare
from mmrewrite.deploy.sources.tensors import TENSOR_SUFFIXES, as_call, read_value
from mmrewrite.errors import RewriteError, summarize
from mmrewrite.quantization.errors import CalibrationError
from mmrewrite.quantization.preparation import copy_of
from mmrewrite.quantization.samples import Sample, checked_samples
from mmrewrite.quantization.weights.pipeline import Data
from mmrewrite.runtime.tasks.audio import AUDIO_SUFFIXES

Named = tuple[str, Any]  # what to call an item in a message, and the item

_PASSAGE = 1000  # characters, which are about 250 tokens
_PASSAGES, _PASSAGES_TO_MEASURE = 20, 4
_NOT_TEXT = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES, *TENSOR_SUFFIXES, ".h5", ".hdf5")


@dataclass
class _Samples:
    """An iterable whose length, for the progress bar, may be unknown."""

    samples: Iterator[Sample]
    total: int | None

    def __iter__(self) -> Iterator[Sample]:
        return self.samples

    def __len__(self) -> int:
        if self.total is None:
            raise TypeError("the length is unknown")
        return self.total


def read_samples(
    data: Any,
    preprocess: Callable[[Any], Any] | None,
    limit: int | None,
    model: nn.Module,
    example: Sample,
    config: DeployConfig,
) -> Iterable[Sample]:
    """Return the samples in `data`. Of a known number, `limit` takes evenly spaced ones."""
    reader = _Reader(model, example, config, preprocess)
    total, items = reader.items(data)
    if limit and total and total > limit:
        chosen = {index * total // limit for index in range(limit)}
        total, items = limit, (item for index, item in enumerate(items) if index in chosen)
    samples = (reader.sample(*item) for item in itertools.islice(items, limit))
    return _Samples(checked_samples(samples, model, example), total)


def data_for_weights(
    calib: CalibConfig,
    model: nn.Module,
    example: Sample,
    config: DeployConfig,
    check_inputs: Sequence[Any],
    gives_tokens: bool,
) -> Data:
    """Return the samples for `int8_weights` and `int4`: the config's, or else what there is."""
    data, source, limit = calib.data, "", calib.max_samples
    if gives_tokens and not calib.preprocess and describe(model).prepare_texts:
        if data is None and _takes_texts(model, example, config):
            from pydoc_data.topics import topics

            data, limit = _passages(topics.values()), _PASSAGES_TO_MEASURE
            source = "passages of Python's documentation"
        elif (texts := _texts_in(data, config)) is not None:
            data, limit = _passages(texts), limit or _PASSAGES
    if data is None:
        samples = [example, *(Sample.of(each, "check input") for each in check_inputs)]
        return Data(samples, "the example" + (" and the check's inputs" if check_inputs else ""))
    return Data(read_samples(data, calib.preprocess, limit, model, example, config), source)


def _takes_texts(model: nn.Module, example: Sample, config: DeployConfig) -> bool:
    """Whether the model has a tokenizer, whose results are all that it needs."""
    try:
        with torch.no_grad():
            for sample in read_samples(["One short text."], None, None, model, example, config):
                sample.run(copy_of(model, share_weights=True))
    except CalibrationError:
        return False
    return True


def _texts_in(data: object, config: DeployConfig) -> Sequence[str] | None:
    """Return the lines of a text file, or a list of texts. Any other data gives None."""
    if isinstance(data, (str, os.PathLike)):
        path = config.find(os.fspath(data))
        is_text = os.path.isfile(path) and path.suffix.lower() not in _NOT_TEXT
        return [line for _, line in _lines(path)] if is_text else None
    if not isinstance(data, (list, tuple)):
        return None
    return data if all(isinstance(x, str) and not os.path.isfile(x) for x in data) else None


def _passages(texts: Iterable[str]) -> list[str]:
    """Join and cut texts into passages. Short lines lack context, and long ones fill the memory."""
    whole = "\n".join(texts)
    length = min(_PASSAGE, max(len(whole) // 4, _PASSAGE // 10))
    # A passage ends with a line if one ends in its second half, and else with a word.
    some = f".{{{length // 2},{length}}}"
    found = re.findall(rf"(?s)\s*({some}(?=\n|\Z)|{some}(?=\s)|\S.{{0,{length}}})", whole)
    return found[:-1] if len(found) > 1 and len(found[-1]) < length // 2 else found


class _Reader:
    def __init__(
        self,
        model: nn.Module,
        example: Sample,
        config: DeployConfig,
        preprocess: Callable[[Any], Any] | None,
    ):
        self.model, self.example, self.config, self.preprocess = model, example, config, preprocess
        self.sourced: Any = None
        parameters = signature_of(model.forward).parameters.values()
        self.parameters = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def items(self, data: Any) -> tuple[int | None, Iterator[Named]]:
        if isinstance(data, (str, os.PathLike)):
            return self._items_at(self.config.find(os.fspath(data)))
        if isinstance(data, (np.ndarray, torch.Tensor, Mapping)):
            return self._rows(data, "calib_config.data")
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise CalibrationError(
                f"calib_config.data must be a path, an array or an iterable, not {data!r}."
            )
        total = len(data) if isinstance(data, Sized) and not hasattr(data, "dataset") else None
        return total, ((f"sample {index}", item) for index, item in enumerate(data))

    def _items_at(self, path: Path) -> tuple[int, Iterator[Named]]:
        suffix = path.suffix.lower()
        if not os.path.exists(path):
            raise CalibrationError(f"calib_config.data names {path}, which doesn't exist.")
        if path.is_dir() or suffix in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES):
            files = _files_in(path) if path.is_dir() else [path]
            return len(files), ((f"sample {file}", file) for file in files)
        if suffix in TENSOR_SUFFIXES:
            return self._rows(_open_arrays(path), str(path))
        if suffix in (".h5", ".hdf5"):
            raise CalibrationError(f"{path} is HDF5, which isn't read. Give the images, or a .npy.")
        return sum(1 for _ in _lines(path)), _lines(path)

    def _rows(self, arrays: Any, where: str) -> tuple[int, Iterator[Named]]:
        """Split arrays along their first axis. A row that lacks the batch axis gets one."""
        call = as_call(arrays, Path(where), self.parameters)
        columns = [*call.args, *call.kwargs.values()]
        lengths = {len(column) if getattr(column, "ndim", 0) else -1 for column in columns}
        if len(lengths) != 1 or -1 in lengths:
            raise CalibrationError(
                f"{where} must hold arrays with the same number of samples along their first axis."
            )
        expected = self._by_name(self.example)

        def row(name: str, column: Any, index: int) -> Any:
            batched = getattr(expected.get(name), "ndim", None) == column.ndim - 1
            return column[index] if batched else column[index : index + 1]

        def sample(index: int) -> Sample:
            given = self._by_name(Sample(call.args, call.kwargs))
            rows = [row(name, column, index) for name, column in given.items()]
            keywords = dict(zip(call.kwargs, rows[len(call.args) :], strict=True))
            return Sample(tuple(rows[: len(call.args)]), keywords)

        total = lengths.pop()
        return total, ((f"sample {index} of {where}", sample(index)) for index in range(total))

    def _by_name(self, sample: Sample) -> dict[str, Any]:
        names = itertools.chain(self.parameters, map(str, itertools.count()))
        return {**dict(zip(names, sample.args, strict=False)), **sample.kwargs}

    def sample(self, name: str, item: Any) -> Sample:
        try:
            found = Sample.of(self._prepared(item), name)
        except Exception as error:
            cause = error if isinstance(error, RewriteError) else summarize(error)
            raise CalibrationError(f"Calibration {name} can't be prepared: {cause}") from error
        return self._like_example(found)

    def _prepared(self, item: Any) -> Any:
        if self.preprocess:
            is_row = isinstance(item, Sample) and len(item.args) == 1 and not item.kwargs
            return self.preprocess(item.args[0] if is_row else item)
        if not isinstance(item, (str, os.PathLike)):
            return item
        suffix = os.path.splitext(item)[1].lower()
        if suffix in TENSOR_SUFFIXES and os.path.isfile(item):
            return as_call(read_value(Path(item)), Path(item), self.parameters)
        self.sourced = self.sourced or describe(self.model)
        if suffix in AUDIO_SUFFIXES and os.path.isfile(item):
            return prepare(self.sourced, "audio", [Path(item)], None)
        if isinstance(item, os.PathLike) or (suffix in IMAGE_SUFFIXES and os.path.isfile(item)):
            return prepare(self.sourced, "image", [Path(item)], self._image_size())
        if not self.sourced.prepare_texts:
            raise CalibrationError(
                "it is text, and the model's tokenizer is unknown. Give calib_config.preprocess, "
                "a function from one line to the model's arguments."
            )
        return self._tokenized(item)

    def _tokenized(self, text: str) -> Any:
        """Shorten a text until it fits the model. Some models reserve two of their positions."""
        config = next(
            (each.config for each in self.model.modules() if hasattr(each, "config")), None
        )
        positions = getattr(config, "max_position_embeddings", None)
        while True:
            call = prepare(self.sourced, "text", [text], None)
            tokens = max(x.shape[-1] for x in Sample.of(call, "").tensors().values() if x.numel())
            if not isinstance(positions, int) or not 0 < positions - 2 < tokens or not text:
                return call
            text = text[: len(text) * (positions - 2) // (tokens + 1)]

    def _image_size(self) -> tuple[int, int] | None:
        images = (tensor for tensor in self.example.tensors().values() if tensor.dim() == 4)
        return next(((image.shape[3], image.shape[2]) for image in images), None)

    def _like_example(self, sample: Sample) -> Sample:
        """Pass arguments as the example does, with its constants, such as `return_dict=False`."""
        given, expected = self._by_name(sample), self._by_name(self.example)
        constants = {k: v for k, v in expected.items() if not Sample((v,)).tensors()}
        merged = constants | given
        leading = list(expected)[: len(self.example.args)]
        if not merged.keys() >= set(leading) or len(sample.args) > len(self.parameters):
            return sample
        return Sample(tuple(merged.pop(name) for name in leading), merged, sample.name)


def _files_in(folder: Path) -> list[Path]:
    """List the images under `folder`, or else its tensor files or audio, less hidden files."""
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    for suffixes in (IMAGE_SUFFIXES, TENSOR_SUFFIXES, AUDIO_SUFFIXES):
        if found := [
            path for path in visible if path.suffix.lower() in suffixes and path.is_file()
        ]:
            return found
    raise CalibrationError(
        f"The calibration folder {folder} holds no images or tensor files, and no audio."
    )


def _lines(path: Path) -> Iterator[Named]:
    try:
        with open_text(path) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield f"sample on line {number} of {path}", line.strip()
    except (OSError, UnicodeError) as error:
        raise CalibrationError(
            f"{path} can't be read as lines of UTF-8 text ({summarize(error)})."
        ) from error


def _open_arrays(path: Path) -> Any:
    """A .npy file is mapped and not loaded, so it may be larger than memory."""
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile):
            pass  # the other reader says what is wrong
    return read_value(path)
