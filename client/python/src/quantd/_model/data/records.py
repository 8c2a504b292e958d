"""Turns the fields of a record into a text, or into a chat as transformers' docs spell one."""

import ast
import contextlib
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from quantd._errors import InvalidArgumentError
from quantd._model import confinement

Message = dict[str, Any]

# In the order in which they are looked for.
_CHATS = "messages", "conversations", "conversation"
_KNOWN = (*_CHATS, "text", "instruction", "prompt")
_QUESTIONS, _CONTEXTS = ("instruction", "prompt"), ("input", "context")
_ANSWERS = "output", "completion", "response", "answer", "chosen"
_IMAGES = "images", "image", "image_url", "image_path", "file_name"
_OTHER_MEDIA = "videos", "video", "audios", "audio"
# All that are read, of those that a table may have.
FIELDS = {*_KNOWN, *_CONTEXTS, *_ANSWERS, "system", "tools", "image"}
_ROLES = dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"], "assistant")
_ROLES |= dict.fromkeys(["observation", "function", "function_response"], "tool")
_ROLES |= {"human": "user"}
_IMAGE_KEYS = {"image", "url", "path", "base64"}
_IMAGE_MARK = "<image>"
_IMAGE_NAME = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?)$", re.IGNORECASE)


@dataclass
class Chat:
    messages: list[Message]
    # What else the template is given, such as `tools`.
    options: dict[str, Any] = field(default_factory=dict)
    # A question and its answer, which a model with no chat template takes as they are.
    pair: tuple[str, str] | None = None

    def parts(self) -> list[dict[str, Any]]:
        lists = (one["content"] for one in self.messages if isinstance(one.get("content"), list))
        return [part for content in lists for part in content]

    def media(self) -> list[dict[str, Any]]:
        return [part for part in self.parts() if part["type"] in ("image", "video", "audio")]


def column_of(fields: Any, named: str, where: str) -> str | None:
    """The field that holds a record's text or chat. None if the record is blank."""
    if not isinstance(fields, dict):
        raise InvalidArgumentError(f"{where} is neither a record with fields nor a text")
    known = [name for name in ([named] if named else _KNOWN) if name in fields]
    if named and not known and named.lower() in fields:
        known = [named.lower()]
    for name in known:
        if name in _QUESTIONS and not named and any(map(fields.get, _CONTEXTS + _ANSWERS)):
            return name
        if value := fields[name]:
            return None if isinstance(value, str) and value.isspace() else name
    if known or not any(fields.values()):
        return None
    wanted = f"no field {named!r}" if named else f"none of the fields {', '.join(_KNOWN)}"
    raise InvalidArgumentError(
        f"{where} has {wanted}. Its fields are {', '.join(map(repr, list(fields)[:30]))}; "
        "name the one that holds the text or the chat with --column"
    )


def _parsed(value: Any) -> Any:
    """Tables often keep lists and objects as text: JSON, or from pandas, Python's notation."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(value)
    raise ValueError(f"{value[:40]!r} stands where a list or an object should")


def _call(call: Any) -> dict[str, Any]:
    call = _parsed(call)
    return dict(call) if "function" in call else {"type": "function", "function": call}


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    part = {key: value for key, value in part.items() if value is not None}
    if "image_url" in part:
        url = part["image_url"]
        return {"type": "image", "url": url["url"] if isinstance(url, dict) else url}
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    return {"type": "image" if "image" in part else "text", **part}


def _message(turn: Any) -> Message:
    if not isinstance(turn := _parsed(turn), dict):
        raise ValueError(f"{str(turn)[:40]!r} stands where a turn should")
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise ValueError(
            f"a turn has the fields {', '.join(map(repr, message))}, and not `role` and `content` "
            "or `from` and `value`"
        )
    message["role"] = _ROLES.get(role := message["role"].lower(), role)
    if role == "function_call":
        message = {"role": "assistant", "tool_calls": message["content"]}
    calls = _parsed(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if calls:
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    if isinstance(message.get("content"), list):
        message["content"] = [_part(part) for part in message["content"]]
    return message


def _image(value: Any, file: str) -> Any:
    """In a form that a processor loads. A relative path starts at the data's file."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value["url"]
    if isinstance(value, bytes):
        import PIL.Image

        return PIL.Image.open(io.BytesIO(value))
    if not isinstance(value, str) or re.match("https?://|data:", value):
        return value
    value = value.removeprefix("file://")
    beside = os.path.join(os.path.dirname(file.rpartition("::")[2]), value)
    confinement.check(value if "://" in value else beside)
    if "://" in beside:
        from datasets.utils.file_utils import xopen

        with xopen(value if "://" in value else beside, "rb") as remote:
            return _image(remote.read(), file)
    for path in (beside, value):
        if os.path.isfile(path):
            return os.path.abspath(path)
    raise ValueError(f"there is no image {beside}")


def _mark_images(chat: Chat, count: int) -> None:
    """Gives a chat that has no parts for its images one for each: at each mark, or at its start."""
    for message in chat.messages:
        if isinstance(text := message.get("content"), str) and _IMAGE_MARK in text:
            pieces = re.split(f"\n?({_IMAGE_MARK})\n?", text)
            parts = ({"type": "image"} if one == _IMAGE_MARK else one for one in pieces if one)
            message["content"] = [_part(part) for part in parts]
    if not chat.media():
        first = next(one for one in chat.messages if one["role"] == "user")
        own = first["content"] if isinstance(first["content"], list) else [_part(first["content"])]
        first["content"] = [*({"type": "image"} for _ in range(count)), *own]


def _place_images(chat: Chat, images: list[Any], file: str) -> None:
    if images and not chat.media():
        _mark_images(chat, len(images))
    parts = [part for part in chat.media() if part["type"] == "image"]
    empty = [part for part in parts if not part.keys() & _IMAGE_KEYS]
    if len(empty) != len(images) and (empty or not parts):
        raise ValueError(f"its turns have places for {len(empty)} images, and it has {len(images)}")
    for part, image in zip(empty, images, strict=False):
        part["image"] = image
    for part in parts:
        for key in part.keys() & (_IMAGE_KEYS - {"base64"}):
            part["image"] = _image(part.pop(key), file)


def _is_turns(value: Any) -> bool:
    if isinstance(value, str) and re.match(r"\s*\[\s*{", value):
        with contextlib.suppress(ValueError):
            value = _parsed(value)
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def _turns(value: Any, role: str) -> list[Message]:
    """Of a field that holds turns, or the text of one."""
    if not isinstance(value, str | list | None):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, list) or _is_turns(value):
        return [_message(turn) for turn in _parsed(value)]
    return [{"role": role, "content": value}] if value else []


def _messages(fields: dict[str, Any], column: str, named: bool) -> list[Message]:
    value = fields[column]
    if not isinstance(value, str | list | None):
        raise ValueError(f"its {column} is neither a text nor a list of turns")
    if column in _QUESTIONS and not named and not isinstance(value, list) and not _is_turns(value):
        value = "\n\n".join(str(one) for one in [value, *map(fields.get, _CONTEXTS)] if one)
    messages = _turns(_parsed(value) if column in _CHATS else value, "user")
    if named:
        return messages
    history = [text for pair in _parsed(fields.get("history") or []) for text in pair]
    earlier = [
        m for i, text in enumerate(history) for m in _turns(text, ("user", "assistant")[i % 2])
    ]
    if messages and messages[-1]["role"] == "assistant":
        return earlier + messages
    answer = _turns(next((fields[name] for name in _ANSWERS if fields.get(name)), ""), "assistant")
    # Sets of preferences repeat the question in each answer.
    return earlier + (answer if answer and answer[0]["role"] != "assistant" else messages + answer)


def _sources_of(part: dict[str, Any]) -> Iterator[str]:
    """The paths and addresses that a processor would open."""
    for key in part.keys() & {*_IMAGE_KEYS, "video", "audio"}:
        for one in part[key] if isinstance(part[key], list) else [part[key]]:
            if isinstance(one, str) and (key != "base64" or "://" in one or os.path.isfile(one)):
                yield one


def _images_of(fields: dict[str, Any]) -> list[Any]:
    found = {name: value for name in _IMAGES if (value := fields.get(name))}
    if not _IMAGE_NAME.search(str(found.get("file_name"))):
        found.pop("file_name", None)
    images: Any = next(iter(found.values()), [])
    return images if isinstance(images, list) else [images]


def is_plain_text(fields: dict[str, Any], column: str, named: bool, sees_images: bool) -> bool:
    value = fields[column]
    return (
        isinstance(value, str)
        and (column == "text" or (named and column not in _CHATS and not _is_turns(value)))
        and not (sees_images and _images_of(fields))
    )


def chat_of(fields: dict[str, Any], column: str, named: bool, file: str) -> Chat:
    """For a record that is no plain text. `named` is whether the user chose the column."""
    for name in _OTHER_MEDIA:
        if fields.get(name) and not named:
            raise ValueError(f"its {name} would be dropped; give each as a part of a turn")
    chat = Chat(_messages(fields, column, named))
    if not chat.messages:
        raise ValueError("it has no turns")
    if fields.get("system") and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": fields["system"]})
    texts = [one.get("content") for one in chat.messages]
    if (
        column not in _CHATS
        and not _is_turns(fields[column])
        and all(isinstance(t, str) for t in texts)
    ):
        answer = texts.pop() if chat.messages[-1]["role"] == "assistant" else ""
        chat.pair = "\n\n".join(map(str, texts)), str(answer)
    if tools := _parsed(fields.get("tools") or fields.get("functions") or []):
        chat.options["tools"] = [_parsed(tool) for tool in tools]
    if documents := fields.get("documents"):
        chat.options["documents"] = _parsed(documents)
    chat.options |= _parsed(fields.get("chat_template_kwargs") or {})
    _place_images(chat, _images_of(fields), file)
    for part in chat.media():
        for source in _sources_of(part):
            confinement.check(source)
    return chat
