"""What a model is calibrated on if the user names no data. docs/calibration.md has why."""

from pathlib import Path

from quantd._errors import InvalidArgumentError
from quantd._model.data import sample
from quantd._model.data.tokens import Encoder, has_tokenizer
from quantd._model.forward import Batch, longest_sequence, tokens_in
from quantd._model.layered import LayeredModel
from quantd._model.request import Request, say

# Model-written prose, code, chats, mathematics and several languages, in parts.
_TEXT, _BETWEEN_PARTS = Path(__file__).with_name("calibration.txt"), "\n%%\n"


def _of_text(request: Request, model: LayeredModel, count: int, window: int) -> list[Batch]:
    encoder = Encoder(
        model.listing["folder"], request.trust_remote_code, model.config.is_encoder_decoder
    )
    window, sequences = min(window, longest_sequence(model, encoder.longest)), []
    for part in _TEXT.read_text(encoding="utf-8").split(_BETWEEN_PARTS):
        for one in encoder.windows(part, window):
            if tokens_in(one.inputs) <= count or (count > 1 and one.shorten(count)):
                count -= tokens_in(one.inputs)
                sequences.append(one.inputs)
    sample.check_ids(model, sequences)
    return sequences


def of_own_text(request: Request, model: LayeredModel, count: int, window: int) -> sample.Sample:
    """Random ids make up the count, and are all that a model with no tokenizer gets."""
    text: list[Batch] = []
    try:
        if has_tokenizer(model.listing["folder"]):
            text = _of_text(request, model, count, window)
    except InvalidArgumentError as error:
        say(warning=f"{error}; so it is calibrated on random ids")
    rest = count - sum(map(tokens_in, text))
    found = sample.of_random_ids(model, rest, window, seed=0)
    if text:
        found.sequences = text + (found.sequences if rest else [])
        found.name, found.of_text = "quantd's text" + " and random ids" * (rest > 0), len(text)
    return found
