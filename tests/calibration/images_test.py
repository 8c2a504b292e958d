"""Records with images go through the model's processor, and its tower."""

import base64
import io
import json

import datasets
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file

from quantd import InvalidArgumentError
from tests.calibration.chat_models import save_llava
from tests.calibration.conftest import write_lines
from tests.support.programs import quantctl, quantctl_json

_PIXELS = torch.randint(256, (40, 50, 3), generator=torch.Generator().manual_seed(0))
IMAGE = PIL.Image.fromarray(_PIXELS.byte().numpy())


def chat(image):
    question = {"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}
    return [question, {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_llava(tmp_path_factory.mktemp("images") / "model")


def processed(model, messages):
    processor = transformers.AutoProcessor.from_pretrained(model)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, **options))


def test_every_way_to_name_an_image_gives_the_processors_own_inputs(draw, model, tmp_path):
    (tmp_path / "set/pictures").mkdir(parents=True)
    for name in "abc":
        IMAGE.save(tmp_path / f"set/pictures/{name}.png")
    encoded = io.BytesIO()
    IMAGE.save(encoded, "png")
    url = "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Noise."}]
    records = [
        {"messages": chat({"type": "image", "path": "pictures/a.png"})},
        {"messages": chat({"type": "image", "image": str(tmp_path / "set/pictures/a.png")})},
        {"messages": chat({"type": "image_url", "image_url": {"url": url}})},
        {"messages": chat({"type": "image"}), "images": ["pictures/a.png"]},
        {"conversations": turns, "image": "pictures/a.png"},
        {"instruction": "What is it?", "output": "Noise.", "image": "pictures/a.png"},
    ]
    records.append({"prompt": "What is it?", "answer": "Noise.", "file_name": "pictures/a.png"})
    write_lines(tmp_path / "set/chats.jsonl", records)
    table = datasets.Dataset.from_list([{"messages": chat({"type": "image"}), "images": [IMAGE]}])
    table.to_parquet(tmp_path / "chats.parquet")
    table.cast_column("messages", datasets.List(datasets.Json())).save_to_disk(tmp_path / "saved")
    # As the Hub's sets of images are.
    (tmp_path / "described/train").mkdir(parents=True)
    IMAGE.save(tmp_path / "described/train/a.png")
    write_lines(tmp_path / "described/train/metadata.jsonl", [records[-1] | {"file_name": "a.png"}])
    card = "---\nconfigs:\n- config_name: default\n  data_files: train/*\n---\n"
    (tmp_path / "described/README.md").write_text(card)
    expected = processed(model, chat({"type": "image", "image": IMAGE}))
    assert (expected["input_ids"] == 2).sum() == 16
    counts = {"set/chats.jsonl": 7, "set": 7, "chats.parquet": 1, "saved": 1, "described": 1}
    for name, count in counts.items():
        found = draw(model, tmp_path / name)
        torch.testing.assert_close(found.sequences, [expected] * count, rtol=0, atol=0)
        assert found.facts["with_images"] == count


@pytest.mark.parametrize(
    ("record", "tokens", "words"),
    [
        ({"messages": chat({"type": "image", "path": "gone.png"})}, 999, "no image .*gone.png"),
        ({"messages": chat({"type": "image"})}, 999, "places for 1 images, and it has 0"),
        ({"messages": chat({"type": "image", "path": "a.png"})}, 20, "raise --tokens"),
    ],
)
def test_no_image_is_dropped_or_cut(draw, model, tmp_path, record, tokens, words):
    IMAGE.save(tmp_path / "a.png")
    with pytest.raises(InvalidArgumentError, match=words):
        draw(model, write_lines(tmp_path / "chats.jsonl", [record]), tokens)


@pytest.mark.usefixtures("installed")
def test_the_statistics_and_the_figures_are_those_of_the_whole_model(model, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    chats = [chat({"type": "text", "text": "No image. "})]
    chats.append(chat({"type": "image", "path": str(tmp_path / "a.png")}))
    data = write_lines(tmp_path / "chats.jsonl", [{"messages": one} for one in chats])
    flags = "--text", data, "--devices=cpu"
    quantctl("calibrate", model, tmp_path / "s.safetensors", *flags, "--no-backward")
    report = quantctl_json("calibrate", model, tmp_path / "weighted.safetensors", *flags)
    assert report["backward_tokens"] == report["tokens"]
    whole = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    seen, losses = [], []
    layer = whole.model.language_model.layers[1].mlp.down_proj
    layer.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    for inputs in (processed(model, json.loads(json.dumps(one))) for one in chats):
        logits, ids = whole(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:]
        losses += torch.nn.functional.cross_entropy(logits, ids, reduction="none")[ids != 2]
    x, found = torch.cat(seen), load_file(tmp_path / "s.safetensors")
    (key,) = [name[:-7] for name in found if name.endswith("layers.1.mlp.down_proj/tokens")]
    assert found[f"{key}/tokens"] == len(x)
    squares, trust = x.square().mean(0), len(x) / (len(x) + 256)
    expected = trust * squares + (1 - trust) * squares.mean()
    torch.testing.assert_close(found[f"{key}/mean_squares"], expected, rtol=1e-3, atol=0)
    report = quantctl_json("evaluate", model, "--against", model, *flags)
    assert report["predictions"] == len(losses) and report["kl_divergence"] == 0
    assert report["perplexity"] == pytest.approx(torch.stack(losses).mean().exp().item(), 1e-4)
