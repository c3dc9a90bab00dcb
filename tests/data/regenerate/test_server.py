"""Replies from a mock server: what is sent, how answers are read, and what happens when it fails."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.regenerate.local import Reply, Request
from drafthead.data.regenerate.server import Server
from drafthead.data.regenerate.store import ReplyStore
from drafthead.errors import DraftheadError, InputError
from drafthead.files import digest
from support import tiny
from support.forked import Fork
from support.mock_writer import MockWriter, shorten_retry_pauses, usual_reply
from support.runs import free_port

KEY = "sk-not-a-real-key"
TOKENIZER = tiny.tokenizer()
PATIENCE = 120  # seconds after which a test that would hang fails
SKIPPED = Reply([], True, None)


def request_of(text, limit):
    prompt = TOKENIZER.encode(f"<|user|>{text}<|end|>\n<|assistant|>")
    return Request(prompt, limit, (Message("user", text),))


def expected_reply(request):
    tokens = usual_reply(request.prompt)[: request.max_new_tokens]
    return Reply(tokens, finished=tokens[-1] == 0, features=None)


REQUESTS = [request_of(text, 6 + i % 5) for i, text in enumerate(tiny.prompts(24, seed=5))]
EXPECTED = [expected_reply(request) for request in REQUESTS]


@pytest.fixture(autouse=True)
def quick_and_keyed(monkeypatch):
    shorten_retry_pauses(monkeypatch)
    monkeypatch.setenv("DRAFTHEAD_SERVER_API_KEY", KEY)


@pytest.fixture
def mock():
    with ExitStack() as stack:
        yield lambda tokenizer=TOKENIZER, **options: stack.enter_context(MockWriter(tokenizer, **options))


def client(url, tokenizer=TOKENIZER, stops=(0,), generation=(), seed=0, is_base=False, end_of_turn=0, **settings):
    generation = GenerationSettings(**dict(generation))
    chat = SimpleNamespace(tokenizer=tokenizer, stop_tokens=frozenset(stops), template_args=generation.template_args)
    chat.is_base = is_base
    chat.end_of_turn = end_of_turn
    return Server(ServerSettings(url=url, **{"concurrency": 8} | settings), generation, seed, chat)


def store_in(folder):
    return ReplyStore(folder, target="any")


def journal_files(folder):
    return sorted(folder.rglob("*.jsonl"))


@pytest.fixture
def write(tmp_path):
    def call(served, requests=REQUESTS, **options):
        with client(served.url, **options) as server:
            call.note = server.note
            return server.generator(store_in(tmp_path / "journal")).write(requests)

    return call


def test_our_ids_and_every_setting_are_sent_and_nothing_goes_to_a_proxy(mock, write, monkeypatch, tmp_path):
    served = mock()
    proxy = mock()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert write(served, generation={"temperature": 0.7, "top_p": 0.9}) == EXPECTED
    assert {reply.finished for reply in EXPECTED} == {True, False}
    assert write.note == f"Replies come from first at {served.url}/v1/completions, as token ids."
    first = next(request for request in served.seen if request.prompt == REQUESTS[0].prompt)
    expected = {"model": "first", "temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    expected |= {"presence_penalty": 0, "frequency_penalty": 0, "stop_token_ids": [0], "max_tokens": 6}
    assert {name: first.body[name] for name in expected} == expected
    assert first.headers["Authorization"] == f"Bearer {KEY}"
    (journal,) = journal_files(tmp_path)
    assert KEY not in journal.read_text()
    assert not proxy.paths


def test_the_journal_answers_the_same_prompt_author_and_sampling_and_no_other(mock, write):
    served = mock()
    requests = REQUESTS[:1]
    sampled = {"temperature": 0.7}
    assert write(served, requests * 2, generation=sampled) == EXPECTED[:1] * 2
    assert write(served, requests, generation=sampled, concurrency=1) == EXPECTED[:1]
    assert len(served.seen) == 1
    for change in [{"seed": 1}, {"model": "second"}, {"generation": sampled | {"top_k": 5}}]:
        write(served, requests, **{"generation": sampled} | change)
    write(served, REQUESTS[:2], generation=sampled)
    seeds = [request.body["seed"] for request in served.seen]
    assert [seed == seeds[0] for seed in seeds] == [True, False, True, True, False]


def test_shards_share_the_slots_and_keep_their_order_when_answers_do_not(mock, tmp_path):
    four_at_once = threading.Barrier(4)
    others_done = threading.Event()
    progress = []
    asking_threads = set()

    def answer_the_first_last(request):
        if request.number < 4:
            four_at_once.wait(PATIENCE)
        if request.number == 0:
            assert others_done.wait(PATIENCE)

    def advance(count):
        progress.append(count)
        if count:
            asking_threads.add(threading.get_ident())
        if sum(progress) == len(REQUESTS) - 1:
            others_done.set()

    def write_shard(start):
        return server.generator(store_in(tmp_path / str(start))).write(REQUESTS[start : start + 3], advance)

    with client(mock(fault=answer_the_first_last).url, concurrency=4) as server, ThreadPoolExecutor(8) as pool:
        shards = list(pool.map(write_shard, range(0, 24, 3)))
    assert list(chain.from_iterable(shards)) == EXPECTED
    assert sum(progress) == len(REQUESTS)
    assert len(asking_threads) == 4


@pytest.mark.slow
def test_every_passing_fault_is_retried(mock, write):
    faults = [408, 429, 500, 502, 503, "drop", "cut", "stall", "garbage", "empty"]
    faults += [{"finish_reason": "abort"}, {"finish_reason": None}, {"token_ids": ["a"]}, {"text": 5}]
    planned = {tuple(request.prompt): fault for request, fault in zip(REQUESTS, faults, strict=False)}
    served = mock(fault=lambda request: None if request.earlier else planned.get(tuple(request.prompt)))
    assert write(served, timeout=1) == EXPECTED
    assert {tuple(request.prompt) for request in served.seen if request.earlier} >= set(planned)


def test_pauses_double_with_jitter_and_follow_retry_after(mock, write, monkeypatch):
    pauses = []
    monkeypatch.setattr("openai._base_client.MAX_RETRY_DELAY", 8)
    monkeypatch.setattr(time, "sleep", pauses.append)
    faults = [(429, "", {"Retry-After": "30"}), 503, 503, 503, 503, 503, None]
    assert write(mock(fault=lambda request: faults[request.earlier]), REQUESTS[:1]) == EXPECTED[:1]
    long_pauses = [pause for pause in pauses if pause >= 0.5]  # a thread pool polls with short ones
    assert long_pauses == pytest.approx([30, 1, 2, 4, 8, 8], rel=0.26)
    assert long_pauses[-1] != long_pauses[-2]


def test_when_retries_run_out_the_answers_are_kept(mock, write):
    served = mock(fault=lambda request: 503 if request.number >= 5 else None)
    with pytest.raises(InputError, match=r"keeps failing \(HTTP 503.*\[key\].*are kept: run again"):
        write(served, retries=2, concurrency=1)
    assert [request.earlier for request in served.seen[:8]] == [0] * 6 + [1, 2]
    fixed = mock()
    assert write(fixed) == EXPECTED
    assert len(fixed.seen) == len(REQUESTS) - 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"status": 401}, "denies access.*DRAFTHEAD_SERVER_API_KEY"),
        ({"fault": lambda _: 403}, "denies access.*DRAFTHEAD_SERVER_API_KEY"),
        ({"status": 404}, "lists no model.*data.server.model"),
        ({"routes": ["/v1/models"]}, "HTTP 404.*url and model"),
        ({"fault": lambda _: 404}, "HTTP 404.*url and model"),
        ({"status": 307}, "redirects.*final URL"),
        ({"unknown": ["max_tokens"]}, "refuses even a plain request.*max_tokens"),
        ({"fault": lambda _: (400, "This model's maximum context length is 8 tokens")}, "data.max_length"),
        ({"fault": lambda _: (400, "No")}, "refuses 24 of 24 prompts.*No"),
        ({"fault": lambda _: {"token_ids": [5, 10**6]}}, "refuses 24 of 24 prompts.*outside the target's vocabulary"),
    ],
)
def test_what_retrying_cannot_mend_is_named_at_once_and_without_the_key(mock, write, options, message):
    served = mock(**options)
    with pytest.raises(InputError, match=message) as error:
        write(served)
    assert KEY not in str(error.value)
    assert "/elsewhere" not in served.paths
    repeats = 1 if message.startswith("refuses 24") else 0  # a refused prompt is asked twice
    assert all(request.earlier <= repeats for request in served.seen)


def test_a_server_that_is_not_there_does_not_use_up_the_retries():
    with pytest.raises(InputError, match=r"cannot be reached.*Start it"):
        client(f"http://127.0.0.1:{free_port()}", retries=10**6).__enter__()


def test_a_server_that_is_still_starting_gets_all_its_retries(mock, write, monkeypatch):
    served = mock(status=503)
    pauses = []

    def start_after_five_pauses(seconds):
        pauses.append(seconds)
        if len(pauses) == 5:
            served.status = None

    monkeypatch.setattr(time, "sleep", start_after_five_pauses)
    assert write(served) == EXPECTED


@pytest.mark.parametrize("fault", [400, 422, 500, {"finish_reason": "content_filter"}, {"finish_reason": "abort"}])
def test_one_prompt_that_is_always_refused_is_skipped(mock, write, fault):
    served = mock(fault=lambda request: fault if request.prompt == REQUESTS[3].prompt else None)
    assert write(served, retries=1) == [*EXPECTED[:3], SKIPPED, *EXPECTED[4:]]
    assert write(mock()) == EXPECTED


@pytest.mark.parametrize(("status", "num_requests"), [(409, 2), (500, 42)])
def test_how_often_a_prompt_that_is_always_refused_is_sent(mock, write, status, num_requests):
    served = mock(fault=lambda _: status)
    assert write(served, REQUESTS[:1]) == [SKIPPED]
    assert len(served.seen) == num_requests


def test_a_route_that_is_not_implemented_is_not_retried(mock, write):
    served = mock(fault=lambda _: 501)
    with pytest.raises(InputError, match="HTTP 501"):
        write(served, REQUESTS[:1], retries=3)
    assert len(served.seen) == 1


@pytest.mark.parametrize(
    "fault",
    ["garbage", {"finish_reason": "abort"}, {"finish_reason": "server_interrupted"}],
    ids=["malformed", "aborted", "interrupted"],
)
def test_a_few_broken_answers_in_a_row_cost_no_reply(mock, write, fault):
    served = mock(fault=lambda request: fault if request.earlier < 3 else None)
    assert write(served, REQUESTS[:1]) == EXPECTED[:1]


def test_a_prompt_is_not_skipped_for_an_outage_that_outlasted_its_retries(mock, write):
    assert write(mock(fault=lambda request: 500 if request.earlier < 2 else None), retries=1) == EXPECTED


@pytest.mark.parametrize("status", [400, 500])
def test_nothing_is_skipped_when_the_server_begins_to_refuse_everything(mock, write, status):
    served = mock(fault=lambda request: setattr(served, "status", status) if request.number == 21 else None)
    with pytest.raises(InputError, match=f"HTTP {status}.*are kept"):
        write(served, concurrency=1, retries=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": False}, "/v1/completions, as text"),
        ({"unknown": ["top_k", "min_p"]}, "as token ids, without the fields that it refuses (top_k, min_p)"),
        ({"unknown": ["return_token_ids", "echo"]}, "encoded again, without the fields that it refuses (return_tok"),
        ({"unknown": ["prompt"]}, "/v1/chat/completions, as token ids, through the server's own chat template."),
        ({"unknown": ["prompt"], "chat_ids_field": "response_token_ids"}, "/v1/chat/completions, as token ids"),
        ({"routes": ["/v1/chat/completions"], "ids": False}, "/v1/chat/completions, as text"),
    ],
)
def test_a_stricter_server_gives_the_same_replies_and_a_note(mock, write, options, message):
    assert write(mock(**options), model="first") == EXPECTED
    assert message in write.note


def test_a_setting_of_the_recipe_is_never_left_out(mock, write):
    with pytest.raises(InputError, match="argument: top_k"):
        write(mock(unknown=["top_k"]), generation={"top_k": 20})


def test_chat_gets_tools_and_template_arguments_and_a_parsed_reply_is_not_guessed_at(mock, write):
    tools = [{"type": "function", "function": {"name": "f"}}]
    parsed = {"content": "b", "reasoning_content": "a"}
    served = mock(routes=["/v1/models", "/v1/chat/completions"], ids=False, fault=lambda _: {"message": parsed})
    request = Request(REQUESTS[0].prompt, 9, REQUESTS[0].history, json.dumps(tools))
    assert write(served, [request], generation={"template_args": {"enable_thinking": True}}) == [SKIPPED]
    body = served.seen[0].body
    assert body["tools"] == tools
    assert body["chat_template_kwargs"] == {"enable_thinking": True}


@pytest.mark.parametrize(
    ("choice", "text", "finished"),
    [
        ({"text": " ban<|user|>"}, " ban<|user|><|end|>", True),
        ({"text": " ban", "finish_reason": "length"}, " ban", False),
        ({"text": " ban", "stop_reason": 1}, " ban<|system|>", True),
        ({"text": " ban", "matched_stop": 1}, " ban<|system|>", True),
        ({"text": " ban", "matched_stop": "a string of its own"}, " ban", False),
        ({"text": " ban<|system|> ban"}, " ban<|system|>", True),
        ({"text": " ban" * 4}, " ban" * 4, False),
        ({"token_ids": TOKENIZER.encode(" ban")}, " ban<|end|>", True),
    ],
)
def test_a_reply_gets_the_end_token_that_it_stopped_at_and_no_other(mock, write, choice, text, finished):
    served = mock(ids=False, fault=lambda _: {"finish_reason": "stop"} | choice)
    assert write(served, [request_of(" ben", 4)], stops=(0, 1)) == [Reply(TOKENIZER.encode(text), finished, None)]


def test_a_text_gets_the_token_that_ends_an_answer_and_not_the_prompts_last_stop_token(mock, write):
    served = mock(ids=False, fault=lambda _: {"finish_reason": "stop", "text": " ban"})
    (reply,) = write(served, [request_of(" ben", 4)], stops=(0, 2), end_of_turn=2)
    assert TOKENIZER.decode(reply.tokens) == " ban<|user|>"


@pytest.mark.parametrize("empty", [{"text": "", "token_ids": []}, {"text": "", "token_ids": [0]}])
def test_an_empty_reply_is_not_journalled_unless_a_base_model_gives_it(mock, write, empty):
    def fault(request):
        return empty | {"finish_reason": "stop"} if request.prompt == REQUESTS[3].prompt else None

    assert write(mock(fault=fault))[3] == SKIPPED
    assert write(mock()) == EXPECTED
    assert write(mock(fault=fault), is_base=True, model="second")[3] == Reply([0], True, None)


def test_a_shards_journal_of_the_first_release_still_counts(mock, write, tmp_path):
    conditions = digest(["first", GenerationSettings().model_dump(), 0, [0]])
    entries = [
        {"key": digest([conditions, request.prompt, request.max_new_tokens]), **vars(reply)}
        for request, reply in zip(REQUESTS[:5], EXPECTED, strict=False)
    ]
    (tmp_path / "shard").write_text("\n".join(map(json.dumps, entries)) + '\n{"key": "torn')
    served = mock()
    with client(served.url) as server:
        assert server.generator(store_in(tmp_path / "journal"), "first", tmp_path / "shard").write(REQUESTS) == EXPECTED
    assert write(served) == EXPECTED
    assert len(served.seen) == len(REQUESTS) - 5


def sentencepiece_like():
    pieces = ["</s>", "▁", "▁a", *map(chr, range(33, 127)), "\n"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("pieces", [["a", "▁a"], ["▁a", "a"], ["▁", "▁a"], ["\n", "a"]])
def test_text_neither_gains_nor_loses_a_leading_space(mock, write, pieces):
    tokenizer = sentencepiece_like()
    tokens = tokenizer.convert_tokens_to_ids([*pieces, "</s>"])
    served = mock(tokenizer, ids=False, reply=lambda _: tokens)
    assert write(served, [Request(tokenizer.encode("Q:"), 9)], tokenizer=tokenizer) == [Reply(tokens, True, None)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reply": lambda _: [70, 71]}, "read as"), ({"reply": lambda _: [10**6]}, "outside"), ({"ids": False}, "reads")],
)
def test_another_tokenizer_is_refused_before_any_prompt(mock, write, options, message):
    served = mock(sentencepiece_like(), **options)
    with pytest.raises(InputError, match=f"another tokenizer than the target.*{message}"):
        write(served)
    assert not served.seen


def stalling_after(count, stalled):
    def fault(request):
        if request.number >= count:
            stalled.release()
            return "stall"

    return fault


def test_leaving_the_block_cancels_the_calls_and_frees_the_writers(mock, tmp_path):
    stalled = threading.Semaphore(0)
    served = mock(fault=stalling_after(0, stalled))
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(KeyboardInterrupt), client(served.url, concurrency=3) as server:
            writes = [
                pool.submit(server.generator(store_in(tmp_path / str(i))).write, REQUESTS[i::2]) for i in range(2)
            ]
            assert all(stalled.acquire(timeout=PATIENCE) for _ in range(3))
            raise KeyboardInterrupt
        writes.append(pool.submit(server.generator(store_in(tmp_path / "late")).write, REQUESTS))
        for blocked in writes:
            with pytest.raises(DraftheadError, match="was stopped"):
                blocked.result(PATIENCE)
    assert len(served.seen) == 3


@pytest.mark.parametrize("late_answer", [None, 503])
def test_an_abandoned_request_is_neither_journalled_nor_retried(mock, tmp_path, late_answer):
    arrived = threading.Event()
    closed = threading.Event()

    def answer_late(request):
        arrived.set()
        closed.wait(PATIENCE)
        return late_answer

    served = mock(fault=answer_late)
    with ThreadPoolExecutor(1) as pool:
        threads_before = set(threading.enumerate())
        with client(served.url, concurrency=1) as server:
            pool.submit(server.generator(store_in(tmp_path / "journal")).write, REQUESTS[:1])
            assert arrived.wait(PATIENCE)
    closed.set()
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(PATIENCE)
    assert len(served.seen) == 1
    assert not journal_files(tmp_path)


VICTIM = """
import json, pathlib, sys, types
from transformers import PreTrainedTokenizerFast
from drafthead.data.regenerate.server import GenerationSettings, Request, ReplyStore, Server, ServerSettings
from drafthead.signals import stopping_at_once
url, folder, requests = sys.argv[1], pathlib.Path(sys.argv[2]), json.loads(sys.argv[3])
chat = types.SimpleNamespace(tokenizer=PreTrainedTokenizerFast.from_pretrained(folder), stop_tokens={0}, arguments={})
chat.is_base, chat.end_of_turn = False, 0
with stopping_at_once(), Server(ServerSettings(url=url, concurrency=4), GenerationSettings(), 0, chat) as server:
    server.generator(ReplyStore(folder / "journal", "any")).write([Request(*request) for request in requests])
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_after_kill_9_nothing_is_lost_or_asked_twice(mock, write, tmp_path, stop_signal):
    """The signals that can be handled must end the process too, although every request is stalled."""
    stalled = threading.Semaphore(0)
    served = mock(fault=stalling_after(10, stalled))
    TOKENIZER.save_pretrained(tmp_path)
    requests = json.dumps([[request.prompt, request.max_new_tokens] for request in REQUESTS])
    with Fork("-c", VICTIM, served.url, tmp_path, requests) as victim:
        every_slot_stalls = all(stalled.acquire(timeout=PATIENCE) for _ in range(4))
        victim.send_signal(stop_signal)
        exit_code = victim.wait(PATIENCE / 2)
    assert every_slot_stalls
    assert exit_code == (-9 if stop_signal == signal.SIGKILL else 1)
    with journal_files(tmp_path)[0].open("a") as journal:
        journal.write('{"format_version":1,"prompt":"0","finished":true,"tokens":[4')
    second = mock()
    assert write(second) == EXPECTED
    answered = [request.prompt for request in served.seen[:10] + second.seen]
    assert sorted(answered) == sorted(request.prompt for request in REQUESTS)
    assert sum(path.read_text().count("\n") for path in journal_files(tmp_path)) == len(REQUESTS)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"data.server=http://me:{KEY}@127.0.0.1:1", "user name or a query.*DRAFTHEAD_SERVER_API_KEY"),
        (f"data.server.url=http://127.0.0.1:1/v1?key={KEY}", "user name or a query"),
        (f"data.server.url=['http://{KEY}@127.0.0.1:1']", "user name or a query"),
        (f"data.server={KEY}", "URL of data.server is not valid"),
        (f"data.server={{url: 'http://127.0.0.1:1', api_key: {KEY}}}", "takes no key.*DRAFTHEAD_SERVER_API_KEY"),
    ],
)
def test_a_secret_in_the_recipe_is_refused_and_not_echoed(override, message):
    with pytest.raises(InputError, match=message) as error:
        load_recipe("quickstart", [override])
    assert KEY not in str(error.value)
