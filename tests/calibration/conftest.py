import dataclasses
import json

import pytest
import torch

from quantd._model.data import sample
from quantd._model.layered import LayeredModel
from quantd._model.request import Request
from tests.support.worker import request_of


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Gives the sample that `calibrate` would run. `draw.warnings` has what the worker said."""
    models = {}

    def draw(folder, text, tokens=32768, held_out=False, **flags):
        if folder not in models:
            request = Request(**request_of("calibrate", folder, tmp_path / "unused"))
            models[folder] = request, LayeredModel(request.model, torch.device("cpu"), None, False)
        request, model = models[folder]
        request = dataclasses.replace(request, text=str(text), work=str(tmp_path), **flags)
        return sample.of_data(request, model, tokens, 2048, held_out)

    draw.warnings = []
    monkeypatch.setattr(sample, "say", lambda warning: draw.warnings.append(warning))
    return draw


def ids_of(drawn):
    return [one["input_ids"][0].tolist() for one in drawn.sequences]


def write_lines(path, records):
    path.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records))
    return path
