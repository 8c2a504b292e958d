"""Turns the fields of a record into a text, or into a chat as transformers' docs spell one."""

import io
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from quantd._errors import InvalidArgumentError

Message = dict[str, Any]

# In the order in which they are looked for.
_CHATS = "messages", "conversations", "conversation"
_KNOWN = (*_CHATS, "text", "instruction", "prompt")
_ANSWERS = {"instruction": ("output", "response"), "prompt": ("completion", "response")}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= {"chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_SHAREGPT_ROLES |= {"function": "tool", "function_response": "tool"}
_IMAGE_KEYS = {"image", "url", "path", "base64"}
_IMAGE_MARK = "<image>"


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
    for name in known:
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
    """Tables often keep lists and objects as JSON text."""
    return json.loads(value) if isinstance(value, str) else value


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
    message = {key: value for key, value in _parsed(turn).items() if value is not None}
    if "role" not in message and "from" in message:
        role = message.pop("from").lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
        if "value" in message:
            message["content"] = message.pop("value")
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise ValueError(
            f"a turn has the fields {', '.join(map(repr, message))}, and not `role` and `content` "
            "or `from` and `value`"
        )
    if message["role"] == "function_call":
        message = {"role": "assistant", "tool_calls": message["content"]}
    elif message["role"] == "function":
        message["role"] = "tool"
    calls = _parsed(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if calls:
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    if isinstance(message.get("content"), list):
        message["content"] = [_part(part) for part in message["content"]]
    return message


def _image(value: Any, file: str) -> Any:
    """In a form that a processor loads. A relative path starts at the data's file."""
    if isinstance(value, dict):
        value = value.get("bytes") or value["path"]
    if isinstance(value, bytes):
        import PIL.Image

        return PIL.Image.open(io.BytesIO(value))
    if not isinstance(value, str) or re.match("https?://|data:", value):
        return value
    value = value.removeprefix("file://")
    beside = os.path.join(os.path.dirname(file.rpartition("::")[2]), value)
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


def _question_and_answer(fields: dict[str, Any], column: str) -> Chat:
    question = "\n\n".join(filter(None, [fields[column], fields.get("input")]))
    answer = next((fields[name] for name in _ANSWERS[column] if fields.get(name)), "")
    turns = [text for pair in _parsed(fields.get("history") or []) for text in pair]
    turns += [question, answer] if answer else [question]
    roles = "user", "assistant"
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
    return Chat(messages, pair=(question, answer))


def _is_a_chat(value: Any, column: str) -> bool:
    return (
        column in _CHATS
        or isinstance(value, list)
        or bool(re.match(r'\s*\[\s*{\s*"(role|from)"', value))
    )


def images_of(fields: dict[str, Any]) -> list[Any]:
    images = fields.get("images") or fields.get("image") or []
    return images if isinstance(images, list) else [images]


def is_plain_text(fields: dict[str, Any], column: str, named: bool) -> bool:
    value = fields[column]
    return (
        isinstance(value, str)
        and (column == "text" or (named and not _is_a_chat(value, column)))
        and not images_of(fields)
    )


def chat_of(fields: dict[str, Any], column: str, named: bool, file: str) -> Chat:
    """For a record that is no plain text. `named` is whether the user chose the column."""
    value = fields[column]
    if not isinstance(value, str | list):
        raise ValueError(f"its {column} is neither a text nor a list of turns")
    if _is_a_chat(value, column):
        answer = fields.get("completion") if column == "prompt" and not named else None
        chat = Chat([_message(turn) for turn in [*_parsed(value), *_parsed(answer or [])]])
    elif column in _ANSWERS and not named:
        chat = _question_and_answer(fields, column)
    else:
        chat = Chat([{"role": "user", "content": value}], pair=(str(value), ""))
    if not chat.messages:
        raise ValueError("it has no turns")
    if fields.get("system") and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": fields["system"]})
    if tools := _parsed(fields.get("tools") or fields.get("functions") or []):
        chat.options["tools"] = [_parsed(tool) for tool in tools]
    if documents := fields.get("documents"):
        chat.options["documents"] = _parsed(documents)
    chat.options |= _parsed(fields.get("chat_template_kwargs") or {})
    _place_images(chat, images_of(fields), file)
    return chat
