#include "client/checkpoint/model/file_kinds.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_split.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// The lists have globs with spaces between them. One that ends with a slash is for a folder.

// These count at the top alone, since a part of the model in a subfolder has such files of its own.
constexpr std::string_view kSecondCopies =
    "pytorch_model*.bin pytorch_model*.index.*json tf_model* flax_model* rust_model.ot "
    "consolidated* model*.bin model*.pt model*.pth model*.ckpt* model*.onnx* *.gguf *.tflite "
    "onnx/ openvino/ coreml/ original/ metal/";
constexpr std::string_view kOfTheSourcesWeights =
    "checklist.chk *sums *sums.txt checksum* *.md5 *.sha256 *.sig";

constexpr std::string_view kLargeTrainingState =
    "optimizer*.pt optimizer*.pth optimizer*.bin optimizer*.safetensors global_step*/ "
    "checkpoint-*/ runs/ wandb/";

struct Kind {
  std::string_view why, globs;
};

// These count at any depth.
constexpr auto kPrivateKinds = std::to_array<Kind>({
    {"hidden, and may be private", ".* .*/"},
    {"may hold a secret",
     "*credential* *credential*/ *secret* *secret*/ *passw* *api?key* *apikey* *access?key* "
     "*service?account* *private?key* token token.* *[-_.]token *[-_.]token.txt "
     "*hf?token hf?token* *access?token* *auth?token* *api?token* keys.* *[-_.]keys.* cookies* "
     "*.tfstate* auth.json stored_tokens *.env env env.* *netrc kubeconfig* rclone.conf id_rsa* "
     "id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.ppk *.p12 *.pfx *.jks *.keytab *.kdbx"},
    {"a trainer's state", kLargeTrainingState},
    {"a trainer's state",
     "optimizer.* opt_state* last.pt last.pth args.json "
     "optim.p* optim_* *optim_states* *_model_states.pt *scheduler.p* scheduler*.bin scaler.p* "
     "rng_state* random_states* training_args.* trainer_state.* training_state* dataloader*.p* "
     "dl_state_dict* latest latest_checkpointed_iteration.txt zero_to_fp32.py *.distcp *.ckpt "
     "pytorch_model_fsdp* pytorch_model_fsdp*/ optimizer*/ checkpoint_*/ checkpoints/ iter_[0-9]*/ "
     "step[-_][0-9]*/ epoch[-_][0-9]*/"},
    {"a log",
     "*tfevents* *.log *.log.* log.* *.out *.err *.wandb wandb-* *_log.* core.[0-9]* log/ logs/ "
     "*_logs/ mlruns/ tensorboard/ "
     "swanlog/"},
    {"data, and may be private",
     "*.jsonl *.jsonl.* *.parquet *.arrow *.sqlite* train.* train_data* valid.* validation.* data/ "
     "dataset/ datasets/"},
    {"a working file", "*~ *.bak *.swp *.tmp *.pyc *.ipynb *.sh *.sbatch __pycache__/ venv/"},
});

// Code and templates may have any name but these.
constexpr std::string_view kPrivateCode =
    ".* secret[-_.]* secrets* *[-_]secret.* *[-_]secrets.* *credential* *passw* *api?key* "
    "*hf?token.* "
    "*access?token* keys.* zero_to_fp32.py";

constexpr std::string_view kKnownNames =
    "config.json generation_config.json *processor_config.json adapter_config.json "
    "adapter_model.* *quant*_config.json sentence_*_config.json config_sentence_transformers.json "
    "tokenizer.* tokenizer_config.json vocab.* merges.txt special_tokens_map.json "
    "added_tokens.json "
    "chat_template.* *.jinja *.model *.tiktoken *.spm tekken.json params.json modules.json readme "
    "readme.* licen[cs]e licen[cs]e.* licen[cs]e-* notice notice.*";
constexpr std::string_view kKnownKinds = "*.py *.safetensors *.bin *.pt *.pth *.npz *.npy";

bool Matches(std::string_view globs, const std::string& name) {
  const std::vector<std::string> each = absl::StrSplit(globs, ' ');
  return std::ranges::any_of(each, [&](const std::string& glob) {
    return fnmatch(glob.c_str(), name.c_str(), FNM_PATHNAME | FNM_CASEFOLD) == 0;
  });
}

}  // namespace

std::string_view ReasonToLeaveOut(const fs::path& name, bool is_folder) {
  const std::string leaf = name.filename().native() + (is_folder ? "/" : "");
  // It tells the Hub which files are large.
  if (leaf == ".gitattributes") return "";
  if (Matches("*.py *.jinja", leaf) && !Matches(kPrivateCode, leaf)) return "";
  for (const Kind& kind : kPrivateKinds) {
    if (Matches(kind.globs, leaf)) return kind.why;
  }
  if (name.has_parent_path()) return "";
  if (Matches(kSecondCopies, leaf)) return kSecondCopy;
  return Matches(kOfTheSourcesWeights, leaf) ? "it describes the source's weight files" : "";
}

bool IsKnownModelFile(const fs::path& name) { return Matches(kKnownNames, name.filename()); }

bool IsCodeOrWeights(const fs::path& name) { return Matches(kKnownKinds, name.filename()); }

bool IsLargeKind(const fs::path& name, bool is_folder) {
  const std::string leaf = name.filename().native() + (is_folder ? "/" : "");
  return Matches(kSecondCopies, leaf) || Matches(kLargeTrainingState, leaf);
}

std::vector<std::string> GlobsOfLargeKinds() {
  std::vector<std::string> globs;
  for (const std::string_view list : {kSecondCopies, kLargeTrainingState}) {
    for (const std::string_view glob : absl::StrSplit(list, ' '))
      globs.push_back(std::string(glob) + (glob.ends_with('/') ? "*" : ""));
  }
  return globs;
}

}  // namespace quantd
