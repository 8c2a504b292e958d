// What a model's names say about its modules. A header does not tell a linear layer from an
// embedding, so this goes by names and by the config.
#pragma once

#include <string>
#include <string_view>

#include "client/checkpoint/model.h"

namespace quantd {

class Architecture {
 public:
  explicit Architecture(const Model& model);

  const std::string& model_type() const { return model_type_; }
  // Whether the rules were written with this model type in mind.
  bool known() const;

  // Why a module with this 2-D weight is left alone. Empty if it is a linear layer to quantize.
  std::string_view ReasonToKeep(std::string_view module, const Shape& shape) const;

  // The name of the set of siblings that engines run as one matrix. Empty if it is in none.
  static std::string FusedSet(std::string_view module);

  // The enclosing vision or audio module's own name, if there is one.
  static std::string_view Tower(std::string_view module);

 private:
  std::string model_type_;
  int64_t vocabulary_;
};

}  // namespace quantd
