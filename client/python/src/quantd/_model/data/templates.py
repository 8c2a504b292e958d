"""Finds the spelling of a chat that its template understands.

Templates differ in what they take: content as a string or as parts, and a call's arguments as an
object or as JSON text. Given the other, one raises, and another writes nothing or Python's own
notation. So each spelling is rendered with a mark in every text, and the first that shows all the
marks is taken.
"""

import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from quantd._model.data.records import Chat, Message
from quantd._model.request import cause_of

_Respell = Callable[[Message], Message]


def _as_it_is(message: Message) -> Message:
    return message


def _content_as_a_string(message: Message) -> Message:
    content = message.get("content", "")
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return message | {"content": "\n".join(part["text"] for part in content)}
    if not isinstance(content, str | list):
        return message | {"content": json.dumps(content, ensure_ascii=False)}
    return message


def _content_as_parts(message: Message) -> Message:
    if isinstance(content := message.get("content"), str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message


def _content_as_parts_for_the_user(message: Message) -> Message:
    return (_content_as_parts if message["role"] == "user" else _content_as_a_string)(message)


def _with_empty_content(message: Message) -> Message:
    return {"content": ""} | message


def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _with_arguments(as_text: bool, message: Message) -> Message:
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


# One of each, in this order. The first of each is what transformers' docs ask for.
_CHOICES: list[list[_Respell]] = [
    [_as_it_is, _developer_as_system],
    [functools.partial(_with_arguments, False), functools.partial(_with_arguments, True)],
    [_as_it_is, _with_empty_content],
    [_as_it_is, _content_as_a_string, _content_as_parts, _content_as_parts_for_the_user],
]


def _spellings(chat: Chat) -> Iterator[Chat]:
    wrapped = chat.options.copy()
    if tools := wrapped.get("tools"):
        wrapped["tools"] = [
            one if "function" in one else {"type": "function", "function": one} for one in tools
        ]
    for options, *steps in itertools.product([chat.options, wrapped], *_CHOICES):
        messages = chat.messages
        for step in steps:
            messages = list(map(step, messages))
        yield Chat(messages, options)


def _marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """A copy with a mark at the end of each text, and what each mark stands for.

    Templates trim a turn and cut the reasoning out of it, but keep its end.
    """
    images = {id(part["image"]): part["image"] for part in chat.media() if "image" in part}
    chat = copy.deepcopy(chat, images)
    marks: dict[str, str] = {}

    def mark(holder: dict[str, Any], key: str, what: str) -> None:
        if isinstance(holder.get(key), str) and holder[key].strip():
            marks[name := f"_mark{len(marks)}_"] = what
            holder[key] += name

    for message in chat.messages:
        turn, content = f"a turn of the role {message['role']!r}", message.get("content")
        mark(message, "content", turn)
        if isinstance(content, dict):
            content["mark"] = "-"
            mark(content, "mark", turn)
        for part in content if isinstance(content, list) else ():
            if part["type"] == "text":
                mark(part, "text", turn)
            for key in ("name", "content") if part["type"].startswith("tool") else ():
                mark(part, key, f"a part of the type {part['type']!r}")
        for call in message.get("tool_calls", ()):
            mark(call["function"], "name", "a tool call")
    for tool in chat.options.get("tools", ()):
        mark(tool.get("function", tool), "name", "the tools")
    return chat, marks


def _shows_notation(chat: Chat, rendered: str) -> bool:
    """Whether the template took a list of parts for a string."""
    for part in chat.parts():
        if part["type"] == "text":
            forms = repr(part), json.dumps(part), json.dumps(part, ensure_ascii=False)
            if any(form in rendered for form in forms):
                return True
        elif f"'type': '{part['type']}'" in rendered:
            return True
    return False


def spelling_for(chat: Chat, render: Callable[[Chat], str]) -> tuple[Chat, list[str]]:
    """And what the template leaves out even so. Raises ValueError if it shows none of the turns."""
    marked, marks = _marked(chat)
    best: tuple[Chat, list[str]] | None = None
    errors, tried = [], []
    for spelled, probe in zip(_spellings(chat), _spellings(marked), strict=True):
        if probe in tried:
            continue
        tried.append(probe)
        try:
            rendered = render(probe)
        except Exception as error:
            errors.append(f"the chat template refuses it: {cause_of(error)}")
            continue
        lost = [what for mark, what in marks.items() if mark not in rendered]
        if _shows_notation(probe, rendered):
            errors.append("the chat template does not understand its parts")
        elif not lost:
            return spelled, []
        elif len(lost) == len(marks):
            errors.append(f"the chat template shows nothing of it, such as {lost[0]}")
        elif best is None or len(lost) < len(best[1]):
            best = spelled, lost
    if best is None:
        raise ValueError(errors[0])
    return best
