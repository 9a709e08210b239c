"""A model: an engine and its tokenizer."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _header, request
from ._library import Handle, as_dict, c_string, call, call_for_tokens, fill, library
from ._names import FileName, locate
from .errors import ArgumentError
from .reply import Reply
from .request import ChatOptions, Message, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _file_name(name: str, value: FileName | None) -> bytes | None:
    return None if value is None else c_string(name, os.fsencode(value))


class Model:
    """A model folder or GGUF file, loaded. Any number of threads may share it, and replies that are
    open at the same time are computed together.

    `path` and `draft_model` may also be any name that the `quern` command takes, such as
    "gemma4:e2b". A model that is missing is then downloaded.

    The options are those of `quern_engine_options`, with sizes in bytes. `chat_template` is Jinja
    source. With `tokenizer=False` the model takes and gives only token ids. `adapters` gives
    LoRA adapters the names by which a request's `adapter` chooses one.
    """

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
        kv_bits: int | None = None,
        batch_rows: int | None = None,
        parallel: int | None = None,
        cache_dir: FileName | None = None,
        cache_dir_limit: int | None = None,
        draft_model: FileName | None = None,
        mtp: bool = True,
        adapters: Mapping[str, FileName] | None = None,
        chat_template: str | None = None,
        tokenizer: bool = True,
    ) -> None:
        options = _header.EngineOptions(ctypes.sizeof(_header.EngineOptions))
        fill(options, device=device, threads=threads, context=context, parallel=parallel)
        fill(options, memory=memory, gpu_memory=gpu_memory, batch_rows=batch_rows)
        fill(options, bits=bits, kv_bits=kv_bits, cache_dir_limit=cache_dir_limit)
        options.cache_dir = _file_name("cache_dir", cache_dir)
        options.draft_model = None if draft_model is None else locate("draft_model", draft_model)
        options.no_mtp = not mtp
        listed = [
            _header.Adapter(c_string("adapters", name), _file_name("adapters", place))
            for name, place in (adapters or {}).items()
        ]
        options.adapters, options.adapter_count = (
            (_header.Adapter * len(listed))(*listed),
            len(listed),
        )
        text_options = _header.TokenizerOptions(ctypes.sizeof(_header.TokenizerOptions))
        fill(text_options, chat_template=chat_template)

        file = locate("path", path)
        text = Handle("tokenizer", file, text_options) if tokenizer else None
        engine = Handle("engine", file, options)
        self._handles: tuple[Handle, Handle | None] | None = (engine, text)
        self.info: dict[str, Any] = as_dict(library().engine_describe(engine).contents)
        """The fields of `quern_engine_info`."""
        if self.info["warning"]:
            warnings.warn(self.info["warning"], RuntimeWarning, stacklevel=2)

    def close(self) -> None:
        """Frees the model, as soon as its open replies have ended."""
        self._handles = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> tuple[Handle, Handle | None]:
        if (handles := self._handles) is None:
            raise ArgumentError("the model is closed")
        return handles

    def _tokenizer(self) -> Handle:
        if (tokenizer := self._open()[1]) is None:
            raise ArgumentError("text needs a tokenizer, and the model was opened without one")
        return tokenizer

    def stats(self) -> dict[str, Any]:
        """The fields of `quern_engine_stats`."""
        stats = _header.EngineStats(ctypes.sizeof(_header.EngineStats))
        library().engine_read_stats(self._open()[0], stats)
        return as_dict(stats)

    def tokenize(self, text: str, *, special: bool = False, bos: bool = False) -> list[int]:
        """With `special`, text that spells a control token becomes that token. With `bos`, the ids
        start with a BOS token if the model uses one."""
        data = text.encode()
        flags = _header.TOKENIZE_SPECIAL * special | _header.TOKENIZE_BOS * bos
        return call_for_tokens("tokenize", self._tokenizer(), data, len(data), flags)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The tokens' bytes, joined. Those that form no character become U+FFFD."""
        tokenizer, length, data = self._tokenizer(), ctypes.c_size_t(), bytearray()
        for token in tokens:
            start = library().token_bytes(tokenizer, request.check_token(token), length)
            data += ctypes.string_at(start, length.value)
        return data.decode(errors="replace")

    def render(
        self,
        messages: Iterable[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt as the chat template writes it."""
        chat, _ = request.write_chat(messages, tools, variables)
        text, length = ctypes.c_void_p(), ctypes.c_size_t()
        call("chat_render", self._tokenizer(), chat, text, length)
        try:
            return ctypes.string_at(text, length.value).decode()
        finally:
            library().free(text)

    def _prompt(self, prompt: str | Iterable[int], options: Options) -> _header.Request:
        tokens = self.tokenize(prompt, bos=True) if isinstance(prompt, str) else prompt
        return request.for_tokens(self._open()[0], tokens, options)

    def generate(self, prompt: str | Iterable[int], **options: Unpack[Options]) -> Reply:
        """Starts to continue a text or token ids, with no template."""
        return Reply(Handle("session", *self._open()), self._prompt(prompt, options))

    def chat(self, messages: Iterable[Message], **options: Unpack[ChatOptions]) -> Reply:
        """Starts the assistant's next turn. A content is a string or a list of parts, such as
        {"type": "text", "text": ...}, {"type": "image", "image": ...} and the same for "audio",
        with a file's bytes or a `pathlib.Path`."""
        asked = request.for_chat(self._open()[0], messages, options)
        return Reply(Handle("session", *self._open()), asked)

    def logits(
        self, prompt: str | Iterable[int], *, chunk: int = 0, adapter: str | None = None
    ) -> NDArray[np.float32]:
        """[tokens, vocabulary], where row i follows token i. `chunk` is the rows in a step."""
        return self._logits(self._prompt(prompt, {"adapter": adapter}), chunk)

    def chat_logits(
        self, messages: Iterable[Message], *, chunk: int = 0, **options: Unpack[ChatOptions]
    ) -> NDArray[np.float32]:
        """The same for a chat's prompt, with a row for each token of its images and audio too."""
        return self._logits(request.for_chat(self._open()[0], messages, options), chunk)

    def _logits(self, asked: _header.Request, chunk: int) -> NDArray[np.float32]:
        if not 0 <= chunk < 1 << 31:
            raise ArgumentError(f"chunk is out of range: {chunk}")
        handles = self._open()
        count = len(call_for_tokens("request_tokenize", *handles, asked))
        # The library refuses a longer prompt before it gives any row.
        rows = np.empty((min(count, self.info["context"]), self.info["vocabulary"]), np.float32)

        def take_row(_: object, index: int, logits: Any) -> int:
            ctypes.memmove(rows[index].ctypes.data, logits, rows[index].nbytes)
            return 0

        session = Handle("session", *handles)
        try:
            call(
                "session_request_logits", session, asked, chunk, _header.LogitsSink(take_row), None
            )
        finally:
            session.close()
        return rows
