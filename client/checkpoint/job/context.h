// What every command does alike: it opens its inputs and its output, and holds them apart.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/observer.h"
#include "client/checkpoint/job/resources.h"
#include "client/checkpoint/model/model.h"
#include "client/checkpoint/output/output.h"

namespace quantd {

class Journal;

class JobContext {
 public:
  JobContext(const Resources& resources, Observer& observer, Journal& journal)
      : resources(resources), observer(observer), journal(journal) {}

  // From any spec that has the flags for running a model.
  template <class Spec>
  ModelRun RunOf(const Spec& spec) const {
    ModelRun run{spec.text(),        spec.split(),   spec.subset(),
                 spec.column(),      spec.tokens(),  spec.trust_remote_code(),
                 resources.cpu_only, resources.reach};
    if constexpr (requires { spec.no_backward(); }) run.no_backward = spec.no_backward();
    return run;
  }

  // Names all that the command writes, before it opens anything. An input that one of them would
  // harm is then refused as it is opened.
  absl::Status WillWrite(std::vector<NamedLocation> outputs);
  // Refuses a --text that cannot be there, and flags that do not suit it.
  absl::Status WillReadText(const ModelRun& run) const;

  struct Source {
    // For messages, as "the source".
    std::string role;
    // A path or an s3:// address. If there is no such path, it may be a Hugging Face id.
    std::string text;
    // Of that id. Empty for the main branch.
    std::string revision;
    // A model on the Hub is read where it is, and not fetched.
    bool headers_only = false;
    // If it is set, a fetch waits for this to pass.
    std::function<absl::Status()> before_fetch;
    // No file beside the weights and the config will be read.
    bool weights_only = false;
  };
  absl::StatusOr<Model> OpenModel(const Source& source) const;

  // Takes these inputs, and the job's credentials, out of the files that an output gets.
  void LeaveOutInputs(std::vector<NamedLocation> inputs, Model& model) const;

  // With `is_folder` false, the output is one file.
  absl::StatusOr<std::unique_ptr<Output>> OpenOutput(const std::string& destination, bool is_folder,
                                                     bool overwrite, bool in_parts = false) const;

  // Runs the plan's casts for their errors, and writes nothing.
  absl::StatusOr<std::vector<CastError>> Measure(const Plan& plan) const;

  const Resources& resources;
  Observer& observer;
  Journal& journal;

 private:
  absl::StatusOr<Model> OpenOnHub(const Source& source) const;
  absl::StatusOr<Model> OpenAt(const Location& location) const;
  absl::Status CheckFilesOf(const Model& model, const std::string& role) const;

  std::vector<NamedLocation> outputs_;
};

}  // namespace quantd
