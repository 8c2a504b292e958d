// The rules behind a verdict. Each names its evidence: a place in the loader's source, at the
// version of its record. tests/loaders runs the loaders to show that they hold.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "client/checkpoint/loaders/verdict.h"

namespace quantd {

// A quantized checkpoint before one loader.
class Trial : public Subject {
 public:
  Trial(const Subject& subject, const View& view) : Subject(subject), view(view) {}

  bool Is(Loader loader) const { return view.loader == loader; }
  bool In(const Dialect& dialect) const { return declared->dialect == &dialect; }
  std::vector<size_t> Quantized(std::span<const size_t> members) const;

  // Cases of one rule become one fault, in the words of the first.
  void Add(Effect effect, std::string_view rule, std::string why,
           std::span<const size_t> cure = {});
  std::vector<Fault> faults() && { return std::move(faults_); }

  const View& view;
  // Set for the rules that hold on one generation.
  std::optional<Generation> gpu;

 private:
  std::vector<Fault> faults_;
  std::map<std::tuple<std::string, bool, std::optional<Generation>>, size_t> places_;
};

// What a loader does with a kind of layer or format, in any architecture.
void CheckQuirks(Trial& trial);
// Whether the loader builds quantized the layers that are, and no others.
void CheckDeclarations(Trial& trial);
// Whether blocks and groups fit the parts of fused layers, and each rank's share.
void CheckShares(Trial& trial);
// What the record has seen go wrong, and what it has not seen at all.
void CheckRecord(Trial& trial);

// These two are of an engine, on the trial's GPU: the limits of the kernels that it chooses there,
// and what the record has seen of them.
void CheckKernels(Trial& trial);
void CheckRecordOnGpu(Trial& trial);

}  // namespace quantd
