"""Replies and hidden states from a server that runs the target's layers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.completions import COMPLETIONS, PROBE, Choice
from drafthead.data.regenerate.journal import STATES_SERVER
from drafthead.data.regenerate.local import OnProgress, Reply, Request
from drafthead.data.regenerate.openai_client import ListedModel, Parsed, RequestError
from drafthead.data.regenerate.server import OnReply, Server
from drafthead.data.states_server.endpoint import START_AS_PLANNED, StatesEndpoint, StatesFile, StatesFileError
from drafthead.data.states_server.states import StatesReader
from drafthead.errors import InputError, join_names
from drafthead.models.batch import Features
from drafthead.models.target.embed_head import TargetEmbedHead

# A server that is restarted leaves the files of its last requests unfinished, so one bad file stops nothing.
MAX_BAD_FILES = 3  # in a row
WITH_REPLY = {"kv_transfer_params": {"include_output_tokens": True}}


class Trial(NamedTuple):
    """A reply, with what the server chose each of its tokens from."""

    tokens: list[int]
    log_probabilities: list[float]  # of those tokens; empty if the server gives none
    final: Tensor  # [tokens, hidden]: the final states that predict them


class StatesConnection(Server):
    """A server that is the target, as a context manager. Entering finds its model, its folder and its layers."""

    endpoint: StatesEndpoint
    writer = STATES_SERVER

    def __init__(self, settings: ServerSettings, target: TargetEmbedHead, final_norm: nn.Module) -> None:
        greedy = GenerationSettings()
        # Whatever this server answers is the target's own answer, an empty one too.
        stop_token = min(target.stop_tokens, default=None)
        super().__init__(settings, greedy, seed=0, chat=Chat(target, greedy), immediate_stop=lambda _: stop_token)
        self.endpoint = StatesEndpoint(settings, target.identity.hidden_size)
        self.dtype = target.embedding.dtype  # of the server's states, once it has written some
        self._target = target
        self._final_norm = final_norm
        self._taps: Sequence[int] | None = None
        self._num_ranks = 1
        self._bad_files: list[StatesFileError] = []  # of the replies since the last good one

    def __enter__(self) -> Self:
        endpoint = self.endpoint
        endpoint.settings = endpoint.settings.changed(model=self._model_name())
        endpoint.find_folder(str(endpoint.settings.model), self._chat.tokenizer.encode(PROBE))
        identity = self._target.identity
        self._reader = StatesReader(endpoint.layers, self._final_norm, identity.hidden_size, self.dtype)
        super().__enter__()
        if self._dialect.route != COMPLETIONS or not self._dialect.returns_token_ids:
            self.__exit__()
            raise endpoint.error("does not take and return token ids at /v1/completions", START_AS_PLANNED)
        return self

    @property
    def is_open(self) -> bool:
        """Whether it still takes requests, which it does not after a failure."""
        return not self._pool.has_stopped

    def for_stage(
        self, generation: GenerationSettings, seed: int, taps: Sequence[int] | None, num_ranks: int
    ) -> "StatesConnection":
        """Return a view of this connection that samples so, and gives these taps, or with None no hidden states.

        `num_ranks` is how many ranks send requests at this stage, and so share the folder's room.
        """
        view = copy.copy(self)
        view._dialect = replace(self._dialect, generation=generation, seed=seed)
        view._generation = generation
        view._seed = seed
        view._taps = taps
        view._num_ranks = num_ranks
        return view

    def as_written(self, requests: Sequence[Request], advance: OnProgress) -> Iterator[tuple[int, Reply]]:
        """Yield each request's index with its reply, as soon as that ends."""
        for index, outcome in self._pool.as_completed(self._ask, requests):
            if isinstance(outcome, RequestError):
                raise self.endpoint.error(f"refused a prompt ({outcome})", "See its log, or leave that prompt out.")
            advance(1)
            yield index, outcome

    def read(self, texts: Sequence[list[int]]) -> list[Features]:
        """Return the features of every token of each text, on the host. Any thread may call this."""
        return self._pool.map(self._read_text, texts)

    def trials(self, requests: Sequence[Request]) -> list[Trial]:
        """Return the server's answer to each request, with all that it tells of how it chose the tokens."""
        return self._pool.map(self._trial, requests)

    def _model_name(self) -> str:
        """Return the name of the served model that is the target. The head alone cannot tell a fine-tune."""
        models = self.endpoint.list_models()
        if self.endpoint.settings.model:
            return self.endpoint.settings.model
        target = self._target.identity.model
        if named := [model for model in models if _was_loaded_from(target, model)]:
            return named[0].name
        names = join_names([_label(model) for model in models])
        raise self.endpoint.error(
            f"does not seem to serve the target, {target}: it lists {names}",
            "Serve the target there. If one of these is the target, or a quantised copy of it, name that in "
            "data.server.model.",
        )

    def _trial(self, request: Request) -> Trial:
        def parse(answer: Any) -> tuple[list[int], list[float]]:
            log_probabilities = (answer["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
            return Choice.parse(answer).token_ids, list(map(float, log_probabilities))

        body = self._dialect.body(request) | WITH_REPLY | {"logprobs": 1}
        parsed, features = self._with_states(body, parse, lambda parsed: request.prompt + parsed[0][:-1])
        return Trial(*parsed, final=features.final[len(request.prompt) - 1 :])

    def _read_text(self, tokens: list[int]) -> Features:
        body = self._dialect.body(Request(tokens, max_new_tokens=1))
        _, features = self._with_states(body, Choice.parse, lambda _: tokens)
        return features

    def _with_states(
        self, body: dict[str, Any], parse: Callable[[Any], Parsed], tokens_read: Callable[[Parsed], list[int]]
    ) -> tuple[Parsed, Features]:
        """Send a request until its file is good, and return the parsed answer and the features."""
        for _ in range(MAX_BAD_FILES):
            try:
                with self.endpoint.exchange(COMPLETIONS, body, parse, self._num_ranks) as (parsed, read_file):
                    return parsed, self._features(read_file(), tokens_read(parsed))
            except StatesFileError as error:
                latest_error = error
            except RequestError as error:
                raise self.endpoint.explain(error) from None
        raise self._bad_file_error(latest_error)

    def _complete(self, request: Request, on_reply: OnReply) -> Reply:
        """Ask for a reply and its hidden states at once. A bad file costs only the states, which can be asked for."""
        if len(self._bad_files) >= MAX_BAD_FILES:
            raise self._bad_file_error(self._bad_files[-1])
        body = self._dialect.body(request) | ({} if self._taps is None else WITH_REPLY)
        with self.endpoint.exchange(COMPLETIONS, body, Choice.parse, self._num_ranks) as (choice, read_file):
            reply = self._receive(request, choice, on_reply)
            lacks_last_state = len(reply.tokens) > len(choice.token_ids)  # The server left out its stop token.
            if self._taps is None or lacks_last_state:
                return reply
            try:
                features = self._features(read_file(), request.prompt + choice.token_ids[:-1])
            except StatesFileError as error:
                self._bad_files.append(error)
                return reply
        self._bad_files.clear()
        return replace(reply, features=features[: len(request.prompt) + len(reply.tokens) - 1])

    def _features(self, file: StatesFile, tokens: list[int]) -> Features:
        self.dtype = file.hidden_states.dtype
        return self._reader.features(file, tokens, self._taps or ())

    def _bad_file_error(self, error: StatesFileError) -> InputError:
        return self.endpoint.error(
            f"gave {MAX_BAD_FILES} bad files of hidden states in a row. The last {error}",
            "See its log and its folder's disk, and compare its command with what `drafthead plan` prints. "
            "Then run again: all work so far is kept.",
        )


def _was_loaded_from(location: str, model: ListedModel) -> bool:
    """Return whether a served model is this hub id or folder. A fine-tune often has the same last part of its name."""
    source = model.root or model.name  # The name is whatever the server was told to call it.
    is_same_folder = Path(location).is_dir() and Path(source).resolve() == Path(location).resolve()
    return not model.is_adapter and (source == location or is_same_folder)


def _label(model: ListedModel) -> str:
    return f"`{model.name}` (from {model.root})" if model.root not in ("", model.name) else f"`{model.name}`"
