"""Finds the spelling of a chat that its template understands.

Templates differ in what they take: content as a string or as parts, and a call's arguments as an
object or as JSON text. Given the other, one raises, and another writes nothing or Python's own
notation. So each spelling is rendered, and the first that shows all of the chat is taken.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from quantd._model.data.records import Chat, Message
from quantd._model.request import cause_of


def _content_as_it_is(message: Message) -> Message:
    return message


def _content_as_a_string(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return message | {"content": "\n".join(part["text"] for part in content)}
    return message


def _content_as_parts(message: Message) -> Message:
    if isinstance(content := message.get("content"), str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message


def _content_as_parts_for_the_user(message: Message) -> Message:
    return (_content_as_parts if message["role"] == "user" else _content_as_a_string)(message)


def _with_arguments(message: Message, as_text: bool) -> Message:
    def respelled(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments", {})
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not as_text and isinstance(arguments, str):
            # A model's own call is not always JSON.
            with contextlib.suppress(ValueError):
                arguments = json.loads(arguments or "{}")
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [respelled(call) for call in calls]} if calls else message


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The first is the one that transformers' docs ask for."""
    contents = (
        _content_as_it_is,
        _content_as_a_string,
        _content_as_parts,
        _content_as_parts_for_the_user,
    )
    tried = []
    for as_text, blank, content in itertools.product(
        (False, True), ({}, {"content": ""}), contents
    ):
        spelled = [content(_with_arguments(blank | one, as_text)) for one in messages]
        if spelled not in tried:
            tried.append(spelled)
            yield spelled


def _texts_of(chat: Chat) -> list[str]:
    """What a template that drops nothing would show."""
    texts = [one["content"] for one in chat.messages if isinstance(one.get("content"), str)]
    texts += [part["text"] for part in chat.parts() if part["type"] == "text"]
    texts += [c["function"]["name"] for one in chat.messages for c in one.get("tool_calls", ())]
    # Many templates trim a turn, and cut the reasoning out of it.
    return [text for one in texts if (text := one.rpartition("</think>")[2].strip())]


def _shows_notation(messages: list[Message], rendered: str) -> bool:
    """Whether the template took a list of parts for a string."""
    for part in Chat(messages).parts():
        if part["type"] == "text":
            marks = repr(part), json.dumps(part), json.dumps(part, ensure_ascii=False)
            if any(mark in rendered for mark in marks):
                return True
        elif f"'type': '{part['type']}'" in rendered:
            return True
    return False


def spelling_for(chat: Chat, render: Callable[[list[Message]], str]) -> list[Message]:
    """Raises ValueError if no spelling shows any of the chat."""
    texts, best, errors = _texts_of(chat), None, []
    for messages in _spellings(chat.messages):
        try:
            rendered = render(messages)
        except Exception as error:
            errors.append(f"the chat template refuses it: {cause_of(error)}")
            continue
        if _shows_notation(messages, rendered):
            errors.append("the chat template does not understand its parts")
            continue
        shown = sum(text in rendered for text in texts)
        if shown == len(texts):
            return messages
        if shown > (best[0] if best else 0):
            best = shown, messages
    if best is None:
        raise ValueError(errors[0] if errors else "the chat template shows nothing of it")
    return best[1]
