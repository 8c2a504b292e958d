"""The ids that are run are those that transformers gives the text or the chat."""

import json

import pytest
import transformers

from quantd import InvalidArgumentError
from tests.calibration.chat_models import TEMPLATES, byte_tokenizer, save_chat_model
from tests.calibration.conftest import ids_of, write_lines

ARGUMENTS = {"city": "Zürich", "days": 3, "since": "2024-01-01", "radius": 0.123456789012345}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def chat(content=lambda text: text, arguments=ARGUMENTS, **of_the_call):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "system", "content": content("Be brief.")},
        {"role": "user", "content": content("Will it rain?")},
        {"role": "assistant", "tool_calls": [call], **of_the_call},
        {"role": "tool", "content": content('{"rain": true}')},
        {"role": "assistant", "content": content("Yes.")},
    ]


def parts(text):
    return [{"type": "text", "text": text}]


AS_TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
# How the author of each template would call it.
WANTED = {
    "prefix": chat(),
    "strings": chat(),
    "parts": chat(parts),
    "either": chat(),
    "text-arguments": chat(arguments=AS_TEXT),
}
WANTED["strings"][2]["content"] = ""
_SHAREGPT = [
    ("human", "Will it rain?"),
    ("function_call", json.dumps({"name": "weather", "arguments": ARGUMENTS})),
    ("observation", '{"rain": true}'),
    ("gpt", "Yes."),
]
_OLD_CALL = {"content": None, "function_call": {"name": "weather", "arguments": AS_TEXT}}
LOGS = {
    "docs": {"messages": chat(), "tools": TOOLS},
    "parts": {"messages": chat(parts), "tools": TOOLS},
    "openai": {"messages": chat(arguments=AS_TEXT), "tools": TOOLS},
    "table": {"messages": json.dumps(chat()), "tools": json.dumps(TOOLS)},
    "old-openai": {"messages": chat(), "functions": TOOLS},
    "sharegpt": {
        "conversations": [{"from": who, "value": text} for who, text in _SHAREGPT],
        "system": "Be brief.",
        "tools": json.dumps(TOOLS),
    },
}
LOGS["openai"]["messages"][2] |= {"content": None, "refusal": None}
LOGS["old-openai"]["messages"][2] = {"role": "assistant"} | _OLD_CALL
LOGS["old-openai"]["messages"][3]["role"] = "function"


def own_ids(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("habit", WANTED)
def test_any_log_gives_the_ids_of_the_chat_that_the_template_was_made_for(draw, tmp_path, habit):
    model = save_chat_model(tmp_path / "model", habit)
    expected = own_ids(model, WANTED[habit], tools=TOOLS)
    assert expected.count(0) == (habit == "prefix")
    shown = byte_tokenizer().decode(expected)
    assert all(text in shown for text in ("Will it rain?", json.dumps(SCHEMA), AS_TEXT))
    for name, record in LOGS.items():
        found = ids_of(draw(model, write_lines(tmp_path / "log.jsonl", [record])))
        assert byte_tokenizer().decode(found[0]) == shown and found == [expected], name
    assert draw.warnings == []


def test_a_template_in_its_old_file_is_used(draw, tmp_path):
    expected = own_ids(save_chat_model(tmp_path / "new", "prefix"), chat())
    model = save_chat_model(tmp_path / "old", None)
    data = write_lines(tmp_path / "log.jsonl", [{"messages": chat()}])
    with pytest.raises(InvalidArgumentError, match="has no chat template"):
        draw(model, data)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["prefix"]}))
    assert ids_of(draw(model, data)) == [expected]


@pytest.mark.parametrize("ends", ["$A", "<s> $A", "$A </s>", "<s> <s> $A </s>"])
def test_each_text_and_each_window_has_the_tokenizers_own_ends(draw, tmp_path, ends):
    model, texts = save_chat_model(tmp_path / "model", ends=ends), ["One.", "Two " * 600, "三"]
    options = {"truncation": True, "max_length": 1024, "return_overflowing_tokens": True}
    expected = transformers.AutoTokenizer.from_pretrained(model)(texts, **options).input_ids
    data = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    assert len(expected) == 5 and ids_of(draw(model, data)) == expected


def test_a_text_that_a_template_has_rendered_gets_no_second_prefix(draw, tmp_path):
    model = save_chat_model(tmp_path / "model", "prefix")
    text = byte_tokenizer(TEMPLATES["prefix"]).apply_chat_template(chat(), tokenize=False)
    found = draw(model, write_lines(tmp_path / "rendered.jsonl", [{"text": text}]))
    assert ids_of(found) == [own_ids(model, chat())]


def test_alpaca_and_completions_are_chats(draw, tmp_path):
    model = save_chat_model(tmp_path / "model")
    turns = [{"role": "user", "content": "Add.\n\n1, 2"}, {"role": "assistant", "content": "3"}]
    records = [
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"instruction": "Add.\n\n1, 2", "input": "", "output": "3"},
        {"prompt": "Add.\n\n1, 2", "completion": "3"},
        {"prompt": turns[:1], "completion": turns[1:]},
    ]
    found = draw(model, write_lines(tmp_path / "pairs.jsonl", records))
    assert ids_of(found) == [own_ids(model, turns)] * 4


def test_a_few_records_that_the_template_refuses_are_left_out_and_named(draw, tmp_path):
    model = save_chat_model(tmp_path / "model", "strict")
    good, bad = ({"messages": [{"role": role, "content": "Hi"}]} for role in ("user", "assistant"))
    found = draw(model, write_lines(tmp_path / "few.jsonl", [good] * 19 + [bad]))
    assert len(found.sequences) == 19
    assert "1 of the 20" in draw.warnings[0] and "line 20: the chat template" in draw.warnings[0]
    with pytest.raises(InvalidArgumentError, match=r"line 2: .* the user goes first"):
        draw(model, write_lines(tmp_path / "many.jsonl", [good, bad, good]))


def test_a_long_chat_keeps_its_start(draw, tmp_path):
    model, messages = save_chat_model(tmp_path / "model"), [{"role": "user", "content": "a" * 2000}]
    found = draw(model, write_lines(tmp_path / "long.jsonl", [{"messages": messages}]))
    assert ids_of(found) == [own_ids(model, messages)[:1024]]
    assert "cut to their first 1024 tokens" in draw.warnings[0]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"speaker": "a", "utterance": "b"}]}, "'speaker', 'utterance', and not"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "url": "data:,"}]}]},
            "no processor",
        ),
        ({"messages": 7}, "neither a text nor a list"),
        ({"text": "\ud83d"}, "surrogates not allowed"),
    ],
)
def test_a_record_that_cannot_be_run_as_it_is_is_refused(draw, tmp_path, record, words):
    (tmp_path / "odd.jsonl").write_text(json.dumps(record))
    with pytest.raises(InvalidArgumentError, match=words):
        draw(save_chat_model(tmp_path / "model"), tmp_path / "odd.jsonl")
