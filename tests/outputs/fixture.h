// Whole jobs, through a daemon in this process, to a folder, to memory or to a real bucket.
#pragma once

#include <fstream>

#include "base/program.h"
#include "client/checkpoint/job/run_job.h"
#include "client/checkpoint/storage/memory_store.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/checkpoint/testing/test_model.h"
#include "server/app/daemon.h"
#include "server/engine/test_device.h"

namespace quantd {

// By their names.
using Files = std::map<std::string, std::string>;

// The kinds of output that can be had here, of those that are `wanted`.
inline auto KindsOf(std::vector<std::string> wanted) {
  if (Variable("QUANTD_TEST_BUCKET").empty()) std::erase(wanted, "bucket");
  return testing::ValuesIn(wanted);
}
inline std::string NameOfKind(const testing::TestParamInfo<std::string>& info) {
  return info.param;
}

// Runs `act` as a stage begins, and stops the job if that returns true.
class AtStage final : public Observer {
 public:
  AtStage(v1::JobStage::Kind kind, std::function<bool()> act) : kind_(kind), act_(std::move(act)) {}
  void OnStage(const v1::JobStage& stage) override {
    stop_ = stop_ || (stage.kind() == kind_ && act_());
  }
  bool ShouldStop() override { return stop_; }

 private:
  const v1::JobStage::Kind kind_;
  const std::function<bool()> act_;
  std::atomic<bool> stop_ = false;
};

class OutputTest : public testing::TestWithParam<std::string> {
 protected:
  // Three files each. The sources "a" and "b" differ in their weights and side files, and not in
  // their configs. "c" makes one file, and has a config of its own.
  static constexpr int kFiles = 3;

  void SetUp() override {
    DeviceSet set;
    set.devices.push_back({std::make_unique<TestDevice>("GPU-0")});
    const DaemonOptions options{.listen = {"unix:/tmp/quantd-test-" + UniqueSuffix()},
                                .metrics_listen = "off",
                                .data_roots = {folder_.path()}};
    ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Start(options, std::move(set)));
    ASSERT_OK_AND_ASSIGN(Client client,
                         Client::Connect({.servers = daemon_->addresses(), .connections = 1}));
    client_ = std::make_shared<Client>(std::move(client));
    if (GetParam() == "memory") store_ = std::make_shared<MemoryStore>();
    if (GetParam() == "bucket") store_ = OpenS3Store(Variable("QUANTD_TEST_BUCKET"));
    for (const auto& [name, last] :
         {std::pair{"a", 1.0F}, {"b", 2.0F}, {"c", 3.0F}, {"nan", NAN}}) {
      TestModel model(Config{{"model_type", last == 3 ? "other" : "own"}});
      for (int layer = 0; layer < (last == 3 ? 1 : kFiles); ++layer) {
        model.Add(absl::StrCat("l.", layer, ".fc.weight"), {64, 64},
                  std::isnan(last) && layer < kFiles - 1 ? 1 : last);
      }
      model.AddFile("more/notes.txt", name).AddFile("empty.txt", "").SaveTo(*sources_, name);
    }
  }

  std::string Destination() const {
    return store_ ? absl::StrCat("s3://bucket/", key_) : (folder_ / key_).native();
  }
  // The next job goes somewhere new.
  void MoveOn() { key_ = UniqueSuffix(); }

  // The job's report, or its failure. `through` stands in for the store.
  absl::StatusOr<Json> Run(const v1::JobSpec& spec, Observer* observer = nullptr,
                           const std::shared_ptr<const Store>& through = nullptr) const {
    const Resources resources{
        .connect = [&](const std::vector<std::string>& /*roots*/) { return client_; },
        .open_store = [&](const std::string& name) -> std::shared_ptr<const Store> {
          if (name == "memory") return sources_;
          return through ? through : store_;
        }};
    Observer silent;
    QD_ASSIGN_OR_RETURN(const Report report,
                        RunJob(spec, resources, observer ? *observer : silent));
    QD_RETURN_IF_ERROR(report.status);
    return Json::parse(report.json);
  }

  v1::JobSpec Quantize(const std::string& source, const std::string& more = "") const {
    return SpecFrom<v1::JobSpec>(absl::StrCat("quantize { source: 's3://memory/", source,
                                              "' destination: '", Destination(),
                                              "' format: 'mxfp8' max_file_bytes: '1' ", more, "}"));
  }
  v1::JobSpec CastFile(const std::string& source, const std::string& more = "") const {
    return SpecFrom<v1::JobSpec>(absl::StrCat("cast { source: 's3://memory/", source,
                                              "/model.safetensors' destination: '", Destination(),
                                              "' format: 'mxfp8' ", more, "}"));
  }

  // What a reader finds at the destination. One file alone has the name "".
  Files Visible() const {
    Files files = All();
    std::erase_if(files, [](const auto& file) { return file.first.starts_with(".quantd"); });
    return files;
  }

  // Whether a job has left anything that is no part of an output.
  bool HasLeftovers() const {
    if (store_) return All() != Visible() || !store_->ListUploads(key_).value().empty();
    return std::ranges::any_of(
        std::filesystem::directory_iterator(folder_.path()), [](const auto& entry) {
          return entry.is_directory() && entry.path().filename().native().starts_with(".quantd");
        });
  }

  // What an undisturbed job makes.
  Files Expected(const std::string& source, bool lone = false) {
    const std::string own = std::exchange(key_, UniqueSuffix());
    EXPECT_OK(Run(lone ? CastFile(source) : Quantize(source)));
    const Files files = Visible();
    key_ = own;
    EXPECT_EQ(files.size(), lone ? 1 : (source == "c" ? 1 : kFiles) + 4);
    return files;
  }

  // As another program would. On disk, a file that was there keeps its time.
  void Write(const std::string& name, const std::string& content) const {
    const std::string key = name.empty() ? key_ : absl::StrCat(key_, "/", name);
    if (store_) {
      ASSERT_OK(store_->Put(key, content, Store::kAlways));
      return;
    }
    std::error_code absent;
    const auto time = std::filesystem::last_write_time(folder_ / key, absent);
    std::filesystem::create_directories((folder_ / key).parent_path());
    std::ofstream(folder_ / key) << content;
    if (!absent) std::filesystem::last_write_time(folder_ / key, time);
  }
  void Remove(const std::string& name) const {
    if (store_) {
      ASSERT_OK(store_->Delete(absl::StrCat(key_, "/", name)));
    } else {
      ASSERT_TRUE(std::filesystem::remove(folder_ / key_ / name));
    }
  }

  // Null for a folder.
  std::shared_ptr<const Store> store_;
  std::string key_ = UniqueSuffix();

 private:
  Files All() const {
    Files files;
    const auto add = [&](const std::string& key, const std::string& content) {
      files[key.substr(std::min(key.size(), key_.size() + 1))] = content;
    };
    if (store_) {
      const Listing objects = store_->List(key_).value();
      for (const auto& [key, object] : objects)
        add(key, store_->Get(key).value_or("removed meanwhile"));
      return files;
    }
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_.path())) {
      const std::string key = entry.path().lexically_relative(folder_.path());
      if (key.starts_with(key_) && entry.is_regular_file())
        add(key, ReadFile(entry.path(), 1 << 20).value());
    }
    return files;
  }

  TestFolder folder_;
  const std::shared_ptr<MemoryStore> sources_ = std::make_shared<MemoryStore>();
  std::unique_ptr<Daemon> daemon_;
  std::shared_ptr<const Client> client_;
};

}  // namespace quantd
