"""Tiny models whose tokenizers lose no byte, with templates that have real ones' habits."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny import save_model

_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}"
_PARTS = (
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    "{% elif p.type == 'image' %}<image>{% endif %}{% endfor %}"
)


def _template(content, arguments="{{ c.function.arguments | tojson }}", start=""):
    calls = "{% for c in m.tool_calls %}CALL {{ c.function.name }} " + arguments + "{% endfor %}"
    turn = "[{{ m.role }}] " + content + calls + "{{ eos_token }}"
    return start + _TOOLS + "{% for m in messages %}" + turn + "{% endfor %}"


TEMPLATES = {
    # As Llama 3's: it writes the BOS itself, and would print a list as Python does.
    "prefix": _template("{{ m.content }}", start="{{ bos_token }}"),
    # As Qwen 2's: no BOS, and it raises for anything but a string.
    "strings": _template("{{ '' + m.content }}"),
    # As SmolVLM's: it shows nothing of a string.
    "parts": _template(_PARTS),
    # As Gemma 3's.
    "either": _template(
        "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
    ),
    # As DeepSeek's: a call's arguments are joined to other text.
    "text-arguments": _template("{{ m.content }}", "{{ '' + c.function.arguments }}"),
    # As Phi-3's: it knows three roles, and no tools.
    "plain": "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "[{{ m.role }}] {{ m.content }}{% endfor %}",
    # As Mistral's.
    "strict": "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user goes first') }}"
    "{% endif %}" + _template("{{ m.content }}"),
}


def byte_tokenizer(template=None, ends="<s> $A"):
    names = ["<s>", "</s>", "<image>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=ends, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={"image_token": "<image>"},
        chat_template=template,
    )


def save_chat_model(folder, habit="either", **options):
    save_model(folder, num_hidden_layers=1, max_position_embeddings=1024)
    byte_tokenizer(TEMPLATES.get(habit), **options).save_pretrained(folder)
    return folder


def save_llava(folder):
    """An image is 16 tokens. Its template is where older releases put it, and there alone."""
    text = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 320}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "model_type": "llama"}
    tower = {"hidden_size": 32, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
    tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "model_type": "clip_vision_model"}
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_index=2)
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, byte_tokenizer(), 8, **options).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["parts"]}))
    return folder
