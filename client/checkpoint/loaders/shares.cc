#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "client/checkpoint/loaders/rules.h"

namespace quantd {
namespace {

struct Heads {
  explicit Heads(const Model& model)
      : queries(Count(model.Setting("num_attention_heads"))),
        keys(Count(model.Setting("num_key_value_heads"))),
        size(Count(model.Setting("head_dim"))) {
    if (keys <= 0) keys = queries;
    if (size <= 0 && queries > 0) size = Count(model.Setting("hidden_size")) / queries;
  }

  // Negative if the config lacks them.
  int64_t queries, keys, size;
};

// One of the engine's quantized layers.
class Shares {
 public:
  Shares(Trial& trial, const Built& built, const Scheme& scheme)
      : trial_(trial),
        built_(built),
        first_(trial.layers[built.members[0]]),
        format_(scheme.format.info()),
        heads_(trial.model),
        ranks_(built.split == Split::kNothing ? 1 : trial.ranks) {}

  void Check() {
    const bool blocks = format_.region_rows > 1;
    if (built_.split == Split::kExperts) {
      if (blocks || ranks_ > 1) Require(first_.rows, ranks_, format_.region_columns, "inner size");
    } else if (built_.split == Split::kColumns && ranks_ > 1) {
      Require(first_.columns, ranks_, format_.region_columns, "columns");
    } else if (blocks) {
      CheckRows();
    }
  }

 private:
  // The rows of each matrix that the layer runs as one. Empty if the headers do not tell.
  std::vector<int64_t> Pieces() const {
    std::vector<int64_t> rows;
    rows.reserve(built_.members.size());
    for (const size_t member : built_.members) rows.push_back(trial_.layers[member].rows);
    if (std::ssize(rows) >= built_.pieces) return rows;
    const int64_t total = std::reduce(rows.begin(), rows.end());
    if (built_.split == Split::kHeads && rows.size() == 2) return {rows[0], rows[1], rows[1]};
    if (built_.split == Split::kHeads && heads_.size > 0 && heads_.queries > 0 &&
        total % heads_.size == 0 && total / heads_.size - heads_.queries == 2 * heads_.keys)
      return {heads_.queries * heads_.size, heads_.keys * heads_.size, heads_.keys * heads_.size};
    if (built_.pieces == 2) return {total / 2, total / 2};
    return {};
  }

  // validate_fp8_block_shape in vLLM, and validate_block_quant_shapes in SGLang. vLLM lets a last
  // piece be ragged on one rank. In the fp8 dialect it skips the check, and misplaces scales.
  void CheckRows() {
    const std::vector<int64_t> pieces = Pieces();
    if (pieces.empty() && ranks_ > 1) {
      trial_.Add(Effect::kUntested, "pieces",
                 absl::StrCat("quantd cannot tell how the ranks share out ", first_.module),
                 built_.members);
    }
    const size_t spared = ranks_ == 1 && (pieces.size() == 1 || trial_.Is(Loader::kVllm)) ? 1 : 0;
    for (size_t i = 0; i + spared < pieces.size(); ++i) {
      // With fewer heads than ranks, each rank has a copy of one.
      const bool copied = built_.split == Split::kHeads && i > 0 && heads_.size > 0;
      Require(pieces[i], copied ? std::clamp<int64_t>(pieces[i] / heads_.size, 1, ranks_) : ranks_,
              format_.region_rows, "rows");
    }
  }

  void Require(int64_t size, int64_t ranks, int64_t multiple, std::string_view what) {
    if (multiple <= 1 || size % (ranks * multiple) == 0) return;
    const bool silent = trial_.Is(Loader::kVllm) && trial_.In(kDeepSeekFp8) && what != "columns";
    trial_.Add(silent ? Effect::kWrongWeights : Effect::kRaises, what,
               absl::StrCat(silent ? "it puts scales on the WRONG rows" : "it raises", ", since ",
                            ranks > 1 ? "each rank's share of " : "", first_.module,
                            built_.pieces > 1 ? " or a layer fused with it" : "", " has ", what,
                            " ", size / ranks, ", not a multiple of ", multiple),
               built_.members);
  }

  Trial& trial_;
  const Built& built_;
  const Layer& first_;
  const FormatInfo& format_;
  const Heads heads_;
  const int64_t ranks_;
};

// Whatever the format. QKVParallelLinear and `divide`, in both engines.
void CheckRanks(Trial& trial) {
  const Heads heads(trial.model);
  const int64_t ranks = trial.ranks;
  const auto refuse = [&](int64_t count, std::string_view what) {
    trial.Add(Effect::kRaises, "ranks",
              absl::StrCat("it raises, since ", ranks, " ranks cannot share ", count, " ", what));
  };
  int64_t experts = 0;
  for (const char* key :
       {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"})
    experts = std::max(experts, Count(trial.model.Setting(key)));
  if (heads.queries > 0 && heads.queries % ranks != 0) refuse(heads.queries, "attention heads");
  for (const Built& built : trial.view.built) {
    if (built.members.empty() || built.split == Split::kNothing) continue;
    const Layer& layer = trial.layers[built.members[0]];
    if (layer.routed && experts > 0 && ranks > experts) refuse(experts, "experts");
    const bool columns = built.split == Split::kColumns;
    const int64_t size = columns ? layer.columns : layer.rows;
    if (built.split != Split::kHeads && size % ranks != 0)
      refuse(size, absl::StrCat(columns ? "columns of " : "rows of ", layer.module));
    if (built.split == Split::kHeads && heads.keys > 0 && heads.keys % ranks != 0 &&
        ranks % heads.keys != 0)
      refuse(heads.keys, "key and value heads");
  }
}

}  // namespace

void CheckShares(Trial& trial) {
  if (trial.Is(Loader::kTransformers)) return;
  CheckRanks(trial);
  for (const Built& built : trial.view.built) {
    if (built.members.empty() || !built.name) continue;
    if (const std::optional<Scheme>& scheme = trial.layers[built.members[0]].scheme)
      Shares(trial, built, *scheme).Check();
  }
}

}  // namespace quantd
