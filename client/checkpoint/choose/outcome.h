// What a quantize makes of a fused set: layers that engines run as one matrix, or a layer alone.
#pragma once

#include <optional>
#include <variant>

#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/steps/step.h"

namespace quantd {

// A daemon casts it.
struct ToCast {
  Scheme scheme;
};

// The source has it quantized, and its codes go to the output as they are.
struct ToPass {
  Scheme scheme;
  // Why it does not get the target's scheme. Absent if it has that already.
  std::optional<Reason> reason;
};

// The output has it unquantized.
struct ToLeave {
  Reason reason;
};

using Outcome = std::variant<ToCast, ToPass, ToLeave>;

inline std::optional<Scheme> SchemeOf(const Outcome& outcome) {
  if (const auto* cast = std::get_if<ToCast>(&outcome)) return cast->scheme;
  if (const auto* pass = std::get_if<ToPass>(&outcome)) return pass->scheme;
  return std::nullopt;
}

inline std::optional<Reason> ReasonOf(const Outcome& outcome) {
  if (const auto* leave = std::get_if<ToLeave>(&outcome)) return leave->reason;
  if (const auto* pass = std::get_if<ToPass>(&outcome)) return pass->reason;
  return std::nullopt;
}

}  // namespace quantd
