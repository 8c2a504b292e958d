"""The ids that are run are those that transformers gives the text or the chat."""

import json

import pytest
import transformers

from quantd import InvalidArgumentError
from tests.calibration import sweep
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
        {"prompt": turns[:1], "completion": "3"},
        {"prompt": "Add.\n\n1, 2", "answer": 3},
        {"prompt": "Add.\n\n1, 2", "chosen": turns, "rejected": turns[:1]},
        {"instruction": "Add.", "context": "1, 2", "response": "3"},
        {"instruction": "", "input": "Add.\n\n1, 2", "output": "3"},
        {"messages": turns[:1], "response": "3"},
        {"messages": str(turns)},
    ]
    found = draw(model, write_lines(tmp_path / "pairs.jsonl", records))
    assert ids_of(found) == [own_ids(model, turns)] * len(records)


def test_a_few_records_that_the_template_refuses_are_left_out_and_named(draw, tmp_path):
    model = save_chat_model(tmp_path / "model", "strict")
    good, bad = ({"messages": [{"role": role, "content": "Hi"}]} for role in ("user", "assistant"))
    found = draw(model, write_lines(tmp_path / "few.jsonl", [good] * 19 + [bad]))
    assert len(found.sequences) == 19
    assert "1 of the 20" in draw.warnings[0] and "line 20: the chat template" in draw.warnings[0]
    with pytest.raises(InvalidArgumentError, match=r"line 2: .* the user goes first"):
        draw(model, write_lines(tmp_path / "many.jsonl", [good, bad, good]))


@pytest.mark.parametrize("order", [1, -1])
def test_the_share_that_cannot_be_used_is_of_the_whole_set(draw, tmp_path, order):
    model = save_chat_model(tmp_path / "model", "strict")
    good, bad = ({"messages": [{"role": role, "content": "Hi"}]} for role in ("user", "assistant"))
    few, many = ([bad] * count + [good] * (6000 - count) for count in (120, 2400))
    assert draw(model, write_lines(tmp_path / "few.jsonl", few[::order]), 1000).tokens == 1000
    with pytest.raises(InvalidArgumentError, match="cannot be used"):
        draw(model, write_lines(tmp_path / "many.jsonl", many[::order]), 1000)


def test_what_a_template_omits_is_respelled_or_named(draw, tmp_path):
    model = save_chat_model(tmp_path / "model", "plain")
    turns = [("system", "a"), ("user", "e"), ("assistant", "s")]
    expected = own_ids(model, [{"role": role, "content": text} for role, text in turns])
    records = [
        {"messages": [{"role": r, "content": t} for r, (_, t) in zip(roles, turns, strict=True)]}
        for roles in (["developer", "human", "gpt"], ["System", "User", "model"])
    ]
    assert ids_of(draw(model, write_lines(tmp_path / "roles.jsonl", records))) == [expected] * 2
    assert draw.warnings == []
    narrator = {"role": "narrator", "content": "a"}
    for record, lost in (
        ({"messages": [*chat()[:2], narrator]}, "a turn of the role 'narrator'"),
        ({"messages": chat()[:2], "tools": TOOLS}, "the tools"),
        ({"messages": chat()[:3]}, "a tool call"),
    ):
        draw(model, write_lines(tmp_path / "lossy.jsonl", [record]))
        assert f"is run without {lost}, which the chat template omits" in draw.warnings.pop()
    with pytest.raises(InvalidArgumentError, match="shows nothing of it"):
        draw(model, write_lines(tmp_path / "lost.jsonl", [{"messages": [narrator]}]))


def test_a_window_that_is_cut_keeps_its_end_and_gets_none_twice(draw, tmp_path):
    model = save_chat_model(tmp_path / "model", ends="<s> $A </s>")
    found = draw(model, write_lines(tmp_path / "t.jsonl", [{"text": "<s>aaaaaaaa</s>"}] * 3), 25)
    assert (
        sorted(ids_of(found), key=len)
        == byte_tokenizer(ends="<s> $A </s>")(["aaa", "a" * 8, "a" * 8]).input_ids
    )


def test_a_model_with_no_processor_takes_a_text_and_not_the_image_beside_it(draw, tmp_path):
    data = write_lines(tmp_path / "news.jsonl", [{"text": "A story.", "image": "thumb.png"}])
    found = draw(save_chat_model(tmp_path / "model"), data)
    assert ids_of(found) == [byte_tokenizer()("A story.").input_ids]


def test_an_encoder_decoder_takes_a_question_and_its_answer_apart(draw, tmp_path):
    (model,) = sweep.save(tmp_path, "marian@generator")
    byte_tokenizer(ends="$A </s>").save_pretrained(model)
    record = {"system": "Count.", "instruction": "1, 2", "output": "3"}
    (found,) = draw(model, write_lines(tmp_path / "pairs.jsonl", [record])).sequences
    own = byte_tokenizer(ends="$A </s>")(["Count.\n\n1, 2"], text_target=["3"])
    assert {key: ids.tolist() for key, ids in found.items()} == {
        key: own[key] for key in ("input_ids", "labels")
    }


def test_a_long_chat_keeps_its_start(draw, tmp_path):
    model, messages = save_chat_model(tmp_path / "model"), [{"role": "user", "content": "a" * 2000}]
    found = draw(model, write_lines(tmp_path / "long.jsonl", [{"messages": messages}]))
    assert ids_of(found) == [own_ids(model, messages)[:1024]]
    assert "line 1 is run without all but its first 1024 tokens" in draw.warnings[0]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"speaker": "a", "utterance": "b"}]}, "'speaker', 'utterance', and not"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "url": "data:,"}]}]},
            "no processor",
        ),
        ({"messages": chat(), "videos": ["a.mp4"]}, "its videos would be dropped"),
        ({"text": ["a", "b"]}, "'a' stands where a list or an object should"),
        ({"messages": 7}, "neither a text nor a list"),
        ({"text": "\ud83d"}, "surrogates not allowed"),
    ],
)
def test_a_record_that_cannot_be_run_as_it_is_is_refused(draw, tmp_path, record, words):
    (tmp_path / "odd.jsonl").write_text(json.dumps(record))
    with pytest.raises(InvalidArgumentError, match=words):
        draw(save_chat_model(tmp_path / "model"), tmp_path / "odd.jsonl")
