"""Data in the forms in which people keep it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import shutil
import tarfile
import zipfile

import datasets
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import torch
import zstandard
from safetensors import safe_open
from safetensors.torch import load_file

from quantd import InvalidArgumentError
from quantd._model.data import sources
from quantd._model.data.files import PASSAGE
from tests.calibration.chat_models import byte_tokenizer, save_chat_model
from tests.calibration.conftest import ids_of, write_lines
from tests.support.hub import ID, Hub
from tests.support.programs import quantctl, quantctl_json, refusal

_WORDS = ["rain", "café", "雨", '"so",', "NA", "007", "a;b\nnext"]
_RANDOM = random.Random(0)
TEXTS = [f"{i}: " + " ".join(_RANDOM.choices(_WORDS, k=_RANDOM.randint(1, 9))) for i in range(600)]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in zip(TEXTS[::2], TEXTS[1::2], strict=True)
]
LINES = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in CHATS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("data") / "model")


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def parquet(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def zipped(path, name, text):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, text)


def shards(path):
    parquet(path / "data/train-00000-of-00002.parquet", CHATS[:100])
    parquet(path / "data/train-00001-of-00002.parquet", CHATS[100:])
    parquet(path / "data/test-00000-of-00001.parquet", CHATS[:3])


def sharegpt(chat):
    who = {"user": "human", "assistant": "gpt"}
    turns = [{"from": who[one["role"]], "value": one["content"]} for one in chat["messages"]]
    return {"id": "a", "conversations": turns}


def alpaca(chat):
    question, answer = (one["content"] for one in chat["messages"])
    return {"instruction": question, "input": "", "output": answer}


def of_bytes(content):
    return lambda path: path.write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )


_ALPACA_ROWS = [["instruction", "input", "output"], *(alpaca(one).values() for one in CHATS)]
FORMS = {
    "chats.parquet": lambda path: parquet(path, CHATS),
    "list.json": of_bytes(json.dumps(CHATS, indent=2)),
    "sharegpt.json": of_bytes(json.dumps([sharegpt(one) for one in CHATS])),
    "chats.jsonl.gz": of_bytes(gzip.compress(LINES.encode())),
    "list.json.gz": of_bytes(gzip.compress(json.dumps(CHATS).encode())),
    "chats.jsonl.zst": of_bytes(zstandard.compress(LINES.encode())),
    "chats.jsonl.bz2": of_bytes(bz2.compress(LINES.encode())),
    "chats.jsonl.xz": of_bytes(lzma.compress(LINES.encode())),
    "chats.zip": lambda path: zipped(path, "inner.jsonl", LINES),
    "alpaca.json": of_bytes(json.dumps([alpaca(one) for one in CHATS])),
    "alpaca.csv": of_bytes(as_csv(_ALPACA_ROWS)),
    "alpaca.csv.gz": of_bytes(gzip.compress(as_csv(_ALPACA_ROWS).encode())),
    "messages.csv": of_bytes(as_csv([["messages"], *([json.dumps(c["messages"])] for c in CHATS)])),
    "pretty.json": of_bytes("\n".join(json.dumps(one, indent=1) for one in CHATS)),
    "notepad.JSONL": of_bytes(LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "powershell.jsonl": of_bytes(LINES.replace("\n", "\r\n").encode("utf-16")),
    "powershell.json": of_bytes(json.dumps(CHATS, ensure_ascii=False).encode("utf-16")),
    "excel.csv": of_bytes((as_csv(_ALPACA_ROWS, delimiter=";") + ";;\r\n").encode("utf-8-sig")),
    "excel.tsv": of_bytes(as_csv(_ALPACA_ROWS, delimiter="\t").encode("utf-16")),
    "v1.2 [final]*.parquet": lambda path: parquet(path, CHATS),
    "a [1].csv.gz": of_bytes(gzip.compress(as_csv(_ALPACA_ROWS).encode())),
    "typed.csv": of_bytes(
        "sep=;\r\nInstruction;Input;Output\r\n" + as_csv(_ALPACA_ROWS[1:], delimiter=";")
    ),
    "no-ending": of_bytes(LINES),
    "shards": shards,
    "saved": lambda path: datasets.Dataset.from_list(CHATS).save_to_disk(path),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sample(draw, model, tmp_path, name):
    expected = draw(model, write_lines(tmp_path / "clean.jsonl", CHATS), 2000)
    FORMS[name](tmp_path / name)
    found = draw(model, tmp_path / name, 2000)
    assert ids_of(found) == ids_of(expected) and found.tokens == 2000
    assert found.facts["records"] == 300 and found.name == name and draw.warnings == []


@pytest.mark.usefixtures("installed")
def test_a_file_a_pipe_and_the_hub_give_the_same_statistics_which_say_what_was_used(
    model, tmp_path
):
    shards(tmp_path / "repository")
    paths = [tmp_path / f"{name}.safetensors" for name in ("file", "pipe", "hub")]
    flags = "--tokens=1000", "--devices=cpu", "--text"
    quantctl("calibrate", model, paths[0], *flags, write_lines(tmp_path / "chats.jsonl", CHATS))
    quantctl("calibrate", model, paths[1], *flags, "/dev/stdin", input=LINES)
    with Hub(tmp_path / "home", {"main": tmp_path / "repository"}) as hub:
        options = {"env": os.environ | hub.settings}
        report = quantctl_json("calibrate", model, paths[2], *flags, ID, "--split=train", **options)
        missing = quantctl("calibrate", model, tmp_path / "s", *flags, "no/such", code=2, **options)
    assert "no/such: No such file or directory, and on the Hub" in missing.stderr
    assert not hub.fetched["data/test-00000-of-00001.parquet"]
    for path in paths[1:]:
        torch.testing.assert_close(load_file(path), load_file(paths[0]), rtol=0, atol=0)
    with safe_open(paths[2], "pt") as file:
        about = json.loads(file.metadata()["quantd.statistics"])
    facts = {
        "split": "train",
        "commit": hub.commits["main"],
        "columns": ["messages"],
        "records": 300,
    }
    assert about["text"] == ID and facts.items() <= about["data"].items() == report["data"].items()
    (model / "README.md").write_text("A model.")
    quantctl("quantize", model, tmp_path / "out", "--format=nvfp4", "--statistics", paths[2])
    used = f"1000 tokens of `{ID}` (split `train`, commit `{facts['commit']}`, column `messages`)"
    assert used in (tmp_path / "out/README.md").read_text()


def test_the_sample_is_of_the_whole_set(draw, model, tmp_path):
    data = write_lines(tmp_path / "many.jsonl", [{"text": f"{i:09}"} for i in range(20000)])
    found = [int(byte_tokenizer().decode(ids[1:])) for ids in ids_of(draw(model, data, 4000))]
    assert len(found) == 400 and found == sorted(found)
    assert all(70 < sum(one // 5000 == quarter for one in found) < 130 for quarter in range(4))


@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
def test_a_long_text_is_sampled_all_through(draw, model, tmp_path, name):
    text = "".join(letter * (PASSAGE - 1) + "\n" for letter in "abcdefgh")
    (tmp_path / name).write_text(json.dumps({"text": text}) if "json" in name else text)
    found = ids_of(draw(model, tmp_path / name, 8 * 1024))
    assert {byte_tokenizer().decode(ids[1]) for ids in found} == set("abcdefgh")
    assert [len(ids) for ids in found] == [512] * 16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it_gives_the_clean_tokens(draw, model, tmp_path, encoding):
    text = "\n".join(TEXTS[:10])
    (tmp_path / "text.md").write_text(text, encoding, newline="\r\n")
    assert ids_of(draw(model, tmp_path / "text.md")) == [byte_tokenizer()(text).input_ids]


def test_a_spreadsheets_cells_stay_text(draw, model, tmp_path):
    cells = ["NA", "007", "1.50", "null", "a, b", "two\nlines"]
    (tmp_path / "one.csv").write_text(
        'text\nNA\n007\n1.50\nnull\na, b\n"two\nlines"\n', newline="\r\n"
    )
    assert ids_of(draw(model, tmp_path / "one.csv")) == byte_tokenizer()(cells).input_ids


def test_a_flag_names_the_column_and_the_split(draw, model, tmp_path):
    parquet(tmp_path / "set/dev.parquet", [{"id": 1, "body": "one", "turns": CHATS[0]["messages"]}])
    parquet(
        tmp_path / "set/test.parquet", [{"id": 2, "body": "two", "turns": CHATS[1]["messages"]}]
    )
    for flags, words in (
        ({}, "needs --split: its splits are validation, test"),
        ({"split": "train"}, "has no split 'train'"),
        ({"split": "test"}, "Its fields are 'id', 'body', 'turns'; name .* with --column"),
        ({"split": "test", "column": "text"}, "has no field 'text'. Its fields are 'id'"),
        ({"split": "test", "column": "id"}, "its id is neither a text nor a list of turns"),
    ):
        with pytest.raises(InvalidArgumentError, match=words):
            draw(model, tmp_path / "set", **flags)
    found = draw(model, tmp_path / "set", split="test", column="body")
    assert ids_of(found) == [byte_tokenizer()("two").input_ids]
    found = draw(model, tmp_path / "set", split="test", column="turns")
    assert ids_of(found) == ids_of(draw(model, write_lines(tmp_path / "one.jsonl", CHATS[1:2])))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("names", "read", "unread"),
    [
        ("a.txt b.md c.py how-to-train.txt README.md", "a.txt b.md c.py how-to-train.txt", ""),
        ("train.jsonl train2.csv train3.txt test.jsonl", "train.jsonl train2.csv train3.txt", ""),
        ("train/a.jsonl test/a.jsonl train/a.png notes.txt", "train/a.jsonl", "notes.txt"),
        ("a.jsonl .hidden/b.jsonl prepare.py", "a.jsonl", "prepare.py"),
    ],
)
def test_no_file_of_a_folder_is_passed_over_in_silence(
    draw, model, tmp_path, names, read, unread, packed
):
    data = tmp_path / "my [own]"
    for name in names.split():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        forms = {".jsonl": json.dumps({"text": name}), ".csv": f"text\n{name}"}
        (data / name).write_text(forms.get((data / name).suffix, name))
    found = draw(model, shutil.make_archive(tmp_path / "set", "zip", data) if packed else data)
    assert [byte_tokenizer().decode(ids[1:]) for ids in ids_of(found)] == read.split()
    assert [one.rpartition(" ")[2] for one in draw.warnings] == unread.split()


def test_a_webdataset_names_its_fields_by_their_endings(draw, model, tmp_path):
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        for number, text in enumerate(TEXTS[:3]):
            (tmp_path / "one").write_text(text)
            archive.add(tmp_path / "one", f"{number}.txt")
    found = draw(model, tmp_path / "set.tar", column="txt")
    assert ids_of(found) == byte_tokenizer()(TEXTS[:3]).input_ids


def test_of_a_huge_set_on_the_hub_a_few_files_are_read_from_all_over(monkeypatch):
    addresses = [f"hf://datasets/{ID}/{number:04}.parquet" for number in range(1000)]
    for size, count in ((1 << 20, 1000), (100 << 20, 20), (5 << 30, 1)):
        monkeypatch.setattr(huggingface_hub.HfFileSystem, "size", lambda *_, size=size: size)
        chosen = sources._few_enough(addresses)
        assert len(chosen) == count and chosen == sorted(chosen)
        assert count == 1 or chosen[0] < addresses[250] < addresses[750] < chosen[-1]


def test_a_text_may_start_like_json(draw, model, tmp_path):
    (tmp_path / "essay.txt").write_text(text := '{"a": 1} is JSON.')
    assert ids_of(draw(model, tmp_path / "essay.txt")) == [byte_tokenizer()(text).input_ids]
    with pytest.raises(InvalidArgumentError, match="is plain text"):
        draw(model, tmp_path / "essay.txt", column="a")


@pytest.mark.parametrize("name", ["records.jsonl", "book.txt"])
def test_evaluate_draws_what_calibrate_does_not(draw, model, tmp_path, name):
    words = [f"<{i:06}>" for i in range(4000)]
    write_lines(tmp_path / "records.jsonl", [{"text": word} for word in words])
    (tmp_path / "book.txt").write_text("".join(words))
    samples = (ids_of(draw(model, tmp_path / name, 12000, one)) for one in (False, True))
    used, held = (set(re.findall(r"<\d+>", str(byte_tokenizer().decode(one)))) for one in samples)
    # Windows of the two sizes end a few tokens apart.
    assert len(held) > 1200 and len(used & held) <= (0 if "json" in name else 30)


def test_a_flag_names_the_subset(draw, model, tmp_path):
    card = "---\nconfigs:\n"
    for name in ("en", "fr"):
        parquet(tmp_path / f"set/{name}/train.parquet", [{"text": name}])
        card += f"- config_name: {name}\n  data_files: {name}/*.parquet\n"
    (tmp_path / "set/README.md").write_text(card + "---\n")
    with pytest.raises(InvalidArgumentError, match=r"needs --subset: its subsets are en, fr"):
        draw(model, tmp_path / "set")
    found = draw(model, tmp_path / "set", subset="fr")
    assert ids_of(found) == [byte_tokenizer()("fr").input_ids] and found.facts["subset"] == "fr"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gbk.txt", "今天下雨".encode("gbk"), "is not UTF-8 text"),
        ("late.txt", b"a " * PASSAGE + "café au lait".encode("cp1252"), r"UTF-8 text, near .*caf"),
        ("cp1252.jsonl", '{"text": "café"}'.encode("cp1252"), "is not UTF-8 text"),
        ("cp1252.json", '[{"text": "café"}]'.encode("cp1252"), "is not UTF-8 text"),
        (
            "cp1252.csv",
            b"text\n" + b"a\n" * PASSAGE + "café.".encode("cp1252"),
            "is not UTF-8 text",
        ),
        ("nul.txt", b"text \0", "is not text"),
        ("book.xlsx", b"PK", "save it as CSV"),
        ("cut.jsonl", LINES[:-9].encode(), "line 300 is not JSON"),
        ("cut.json", json.dumps(CHATS)[:-2].encode(), "premature EOF"),
        ("cut.jsonl.gz", gzip.compress(LINES.encode())[:-99], "ended before"),
        ("cut.parquet", b"PAR1 and no more", "Parquet"),
        ("ragged.csv", b"id,text\n1,a, b\n", "line 2: it has more cells than the header"),
        ("quote.tsv", b'id\ttext\n1\t"a\n2\tb\n3\t"c" d\n', "line 4: .* expected after"),
        ("title.csv", b"My prompts,\nid,text\n1,a\n", "Its fields are 'My prompts', 'column 2'"),
        ("wrapped.json", b'{"data": [{"text": "a"}]}', "Its fields are 'data'"),
        ("numbers.json", b"[1, 2]", "record 1 is neither"),
        ("empty.txt", b"", "too little text"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-8:] else "",
)
def test_a_file_that_cannot_be_read_is_refused_by_name(draw, model, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=f"{name}.*{words}"):
        draw(model, tmp_path / name)


def test_slips_in_the_flags_are_refused_before_python_starts(model, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTD_PYTHON", "false")
    job = "calibrate", model, tmp_path / "s.safetensors"
    assert "data/chats.jsonl: No such file" in refusal(*job, "--text=data/chats.jsonl")
    assert "is one file" in refusal(*job, "--text", model / "config.json", "--split=train")
    assert "need --text" in refusal(*job, "--column=body")
