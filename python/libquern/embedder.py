"""A model that embeds or reranks."""

from __future__ import annotations

import ctypes
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _header
from ._library import Handle, as_dict, call, fill, library
from ._names import FileName, locate
from .errors import ArgumentError, Error
from .request import check_token

Text = str | Iterable[int]


def _as_text(text: Text) -> _header.Text:
    if isinstance(text, str):
        data = text.encode()
        return _header.Text(data, None, len(data))
    if isinstance(text, bytes):
        raise TypeError("a text is a str or token ids, not bytes")
    tokens = [check_token(token) for token in text]
    return _header.Text(None, (ctypes.c_int32 * len(tokens))(*tokens), len(tokens))


class Embedder:
    """An embedding model or a reranker, loaded from a folder or a GGUF file. Any number of threads
    may share it, and their texts are computed together. The options are those of `Model`."""

    def __init__(
        self,
        path: FileName,
        *,
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        memory: int | None = None,
        gpu_memory: int | None = None,
        bits: int | None = None,
        batch_rows: int | None = None,
    ) -> None:
        options = _header.EngineOptions(ctypes.sizeof(_header.EngineOptions))
        fill(options, device=device, threads=threads, context=context, bits=bits)
        fill(options, memory=memory, gpu_memory=gpu_memory, batch_rows=batch_rows)
        handle = Handle("embedder", locate("path", path), options)
        self._handle: Handle | None = handle
        self.info: dict[str, Any] = as_dict(library().embedder_describe(handle).contents)
        """The fields of `quern_engine_info`."""
        names = (library().embedder_prompt_name(handle, i) for i in itertools.count())
        self.prompt_names: list[str] = [name.decode() for name in iter(names.__next__, None)]
        if self.info["warning"]:
            warnings.warn(self.info["warning"], RuntimeWarning, stacklevel=2)

    def close(self) -> None:
        """Frees the model, as soon as the calls that are under way have ended."""
        self._handle = None

    def __enter__(self) -> Embedder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, function: str, texts: Iterable[Text], width: int, request: _header.EmbedRequest
    ) -> NDArray[np.float32]:
        if (handle := self._handle) is None:
            raise ArgumentError("the model is closed")
        if isinstance(texts, str):
            raise TypeError("give a list of texts, not one text")
        items = [_as_text(text) for text in texts]
        request.texts, request.text_count = (_header.Text * len(items))(*items), len(items)
        results = np.empty((len(items), width), np.float32)
        usage = _header.EmbedUsage(ctypes.sizeof(_header.EmbedUsage))
        floats = results.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        try:
            call(function, handle, request, floats, usage)
        except Error as error:
            if usage.failed_text >= len(items):
                raise
            raise type(error)(f"texts[{usage.failed_text}]: {error}") from None
        return results

    def embed(
        self,
        texts: Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """[texts, dimensions]. A text may be token ids, which are taken as they are."""
        request = _header.EmbedRequest(ctypes.sizeof(_header.EmbedRequest))
        fill(request, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions)
        fill(request, truncate=bool(truncate), unnormalized=not normalize)
        whole = self.info["dimensions"]
        width = dimensions if dimensions and 0 < dimensions < whole else whole
        return self._run("embed", texts, width, request)

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """For each text, the logit that it answers the query. Higher is better."""
        request = _header.EmbedRequest(ctypes.sizeof(_header.EmbedRequest))
        fill(request, prompt=prompt, prompt_name=prompt_name, truncate=bool(truncate))
        request.query = ctypes.pointer(_as_text(query))
        return self._run("rerank", texts, 1, request)[:, 0]
