// The one place that decides which files beside a model's weights belong to the model.
#pragma once

#include "client/checkpoint/model/model.h"

namespace quantd {

// Fills in the model's `side_files`, `config_mode`, `left_out` and `side_fault`.
void FindSideFiles(Model& model);

}  // namespace quantd
