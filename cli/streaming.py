"""`drafthead generate`: print a reply as it is decoded, with the accepted drafts coloured."""

from drafthead.cli.summaries import ACCEPTED
from drafthead.cli.terminal import console, plain
from drafthead.configs.schema import GenerationSettings
from drafthead.data.chat import Chat
from drafthead.data.conversation import Conversation
from drafthead.errors import InputError
from drafthead.eval.acceptance import summarize
from drafthead.eval.decoder import decode
from drafthead.eval.evaluation import request_for
from drafthead.models.drafter import Drafter
from drafthead.models.target import Target


def stream_reply(
    target: Target, drafter: Drafter, prompt: str, depth: int, generation: GenerationSettings, max_new_tokens: int
) -> None:
    chat, out = Chat(target, generation), console()
    request = request_for(Conversation.of_prompt(prompt), chat, target, max_new_tokens)
    if request.max_new_tokens < 1:
        raise InputError(f"The prompt fills the target's {target.max_positions} positions", "Shorten it.")
    reply: list[int] = []
    shown, accepted = 0, []
    for emitted in decode(target, drafter, request, depth, generation):
        accepted.append(len(emitted) - 1)
        for tokens, style in [(emitted[:-1], ACCEPTED), (emitted[-1:], "")]:
            reply += tokens
            text = chat.text(reply).rstrip("\ufffd")  # a character may span several tokens
            out.print(plain(text[shown:], style), end="")
            shown = max(shown, len(text))
    out.print()
    found = summarize([accepted[1:]], depth)  # the first token is the prefill's
    console(stderr=True).print(
        f"{found.tokens} tokens in {found.rounds} verifications: acceptance length {found.acceptance_length:.2f}."
        + (" Accepted drafts are green." if out.color_system else "")
    )
