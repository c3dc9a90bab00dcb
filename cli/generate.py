"""`drafthead generate`: print a reply as it is decoded, with the accepted drafts coloured."""

from collections.abc import Iterator

from drafthead.cli.summaries import ACCEPTED
from drafthead.cli.terminal import console, plain
from drafthead.data.chat.conversation import Conversation
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import summarize
from drafthead.eval.decoding import decode, require_decodable
from drafthead.eval.references import coloured, request_for
from drafthead.eval.scorer import Scorer
from drafthead.models.decoding.tree import Tree


def stream_reply(scorer: Scorer, prompt: str, max_new_tokens: int) -> None:
    target, (drafter,), options, chat = scorer.target, scorer.networks, scorer.options, scorer.answers.chat
    request = request_for(Conversation.of_prompt(prompt).opening, chat, max_new_tokens)
    if request.max_new_tokens < 1:
        raise InputError(f"The prompt fills the target's {target.max_positions} positions", "Shorten it.")
    tree = scorer.search_trees([])[0][options.tree] if options.tree else Tree.chain(scorer.depth)
    require_decodable(target, drafter, tree)
    out, accepted = console(), []

    def counted() -> Iterator[list[int]]:
        for emitted in decode(
            target, drafter, request, tree, scorer.generation, sampled_drafts=scorer.samples(drafter)
        ):
            accepted.append(len(emitted) - 1)
            yield emitted

    for text, drafted in coloured(chat, counted()):
        out.print(plain(text, ACCEPTED if drafted else ""), end="")
    out.print()
    found = summarize([accepted[1:]], tree.depth)  # the first token is the prefill's
    console(stderr=True).print(
        f"{found.tokens} tokens in {found.rounds} verifications: acceptance length {found.acceptance_length:.2f}."
        + (" Accepted drafts are green." if out.color_system else "")
    )
