"""Deal with text that a chat template has already rendered, so that the target's template does not render it again.

Hermes' data sets write tools, calls and results into the messages, between tags. Those are turned back into data.
A whole rendered prompt is only recognised, as each template would need a parser of its own.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace

from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.reader.messages import read_call, read_tools
from drafthead.data.reader.unusable import Unusable
from drafthead.data.reader.values import decoded


def _between_tags(tag: str) -> re.Pattern[str]:
    """Return a pattern for a tag's content. It stops at the next tag, so that unclosed ones cost linear time."""
    return re.compile(rf"<{tag}>((?:(?!</?{tag}>).)*+)</{tag}>", re.DOTALL)


_TOOLS = _between_tags("tools")
_CALL = _between_tags("tool_call")
_RESULT = _between_tags("tool_response")
# How the first turn opens in ChatML, Llama 3 and 4, Gemma, gpt-oss, Phi, DeepSeek, and Mistral or Llama 2.
_FIRST_TURN = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>)?\s*"
    r"((<\|(im_start|start_header_id|header_start|start)\|>|<start_of_turn>)(system|user)"
    r"|<\|(system|user)\|>|<\uff5c(begin\u2581of\u2581sentence|User)\uff5c>|\[INST\])"
)


def is_rendered(text: str) -> bool:
    """Return whether a text begins as a chat template's output does."""
    return _FIRST_TURN.match(text) is not None


def without_tool_tags(conversation: Conversation) -> Conversation:
    """Return a conversation in Hermes' style with its tools, calls and results as data.

    One that has neither `tools` nor a tool's message stays as it is: the template adds nothing to such a text.
    """
    first, *others = conversation.messages
    blocks = list(_TOOLS.finditer(first.content)) if first.role == "system" else []
    has_tagged_result = any(message.role == "tool" and _results(message) for message in others)
    if not has_tagged_result and not (blocks and conversation.tools):
        return conversation

    tools = {tool["function"]["name"]: tool for tool in json.loads(conversation.tools or "[]")}
    system = first.content
    for block in blocks:
        if definitions := _definitions(block[1]):
            system = system.replace(block[0], "").strip()
            for tool in json.loads(definitions):
                tools.setdefault(tool["function"]["name"], tool)
    messages = [first._replace(content=system)] if system or not blocks else []
    for message in others:
        if message.role == "assistant":
            messages.append(_with_calls(message))
        else:
            messages += _results(message) or [message]
    if not any(message.role == "user" for message in messages):
        return conversation
    return replace(conversation, messages=tuple(messages), tools=read_tools(list(tools.values())))


def _definitions(text: str) -> str:
    """Return the tools in a block, which holds a list or one on each line, or "" if it holds anything else."""
    whole = decoded(text.strip())
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    with suppress(Unusable):
        return read_tools(lines if isinstance(whole, str) else whole)
    return ""


def _with_calls(answer: Message) -> Message:
    try:
        calls = tuple(read_call(decoded(text.strip())) for text in _CALL.findall(answer.content))
    except Unusable:  # a broken call stays the text that the model wrote
        return answer
    if not calls:
        return answer
    return answer._replace(content=_CALL.sub("", answer.content).strip(), tool_calls=answer.tool_calls or calls)


def _results(message: Message) -> list[Message]:
    """Return a tool's message for each tagged result, if the message holds nothing else."""
    texts = _RESULT.findall(message.content)
    if not texts or _RESULT.sub("", message.content).strip():
        return []
    name = message.name if message.role == "tool" else ""
    return [message._replace(role="tool", name=name, content=text.strip()) for text in texts]
