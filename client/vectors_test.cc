// The vectors that tests/e2e/vectors_test.py holds the Python client to.
#include "base/secrets.h"
#include "base/source_fault.h"
#include "base/testing.h"
#include "client/policy.h"
#include "kernels/cast.h"
#include "kernels/names.h"
#include "nlohmann/json.hpp"

namespace quantd {
namespace {

using Json = nlohmann::json;

Json Vectors(const char* name) {
  Json vectors = Json::parse(ReadFile("tests/data/clients.json", 1 << 20).value()).at(name);
  EXPECT_FALSE(vectors.empty()) << name;
  return vectors;
}

TEST(VectorsTest, Remedies) {
  constexpr std::array kNames = {"wait", "resend", "move", "end"};
  const Json remedies = Vectors("remedies");
  for (int number = 1; number <= 16; ++number) {
    const absl::Status failure(static_cast<absl::StatusCode>(number), "");
    EXPECT_EQ(kNames.at(static_cast<size_t>(RemedyFor(failure))),
              remedies.at(absl::StatusCodeToString(failure.code())))
        << failure;
  }
  EXPECT_EQ(RemedyFor(About("a tensor", SourceFault("a NaN"))), Remedy::kDiscard);
}

TEST(VectorsTest, Constants) {
  const Json ours = {{"max_sends", kMaxSends},
                     {"oldest_daemon", kOldestDaemon},
                     {"connect_seconds", kConnectTime.count()},
                     {"busy_seconds", kBusyTime.count()},
                     {"job_call_seconds", kJobCallTime.count()},
                     {"job_watch_seconds", kJobWatchTime.count()},
                     {"ping_interval_seconds", kPingInterval.count()},
                     {"ping_timeout_seconds", kPingTimeout.count()},
                     {"slab_bytes", kSlabBytes}};
  EXPECT_EQ(ours, Vectors("constants"));
}

TEST(VectorsTest, VersionsAreComparedAsNumbers) {
  for (const char* old : {"", "0.0.1", "0.1.0", "0.1.10"}) EXPECT_TRUE(IsTooOld(old)) << old;
  for (const char* recent : {"0.2.0", "0.2.1", "0.10.0", "1.0.0"})
    EXPECT_FALSE(IsTooOld(recent)) << recent;
}

TEST(VectorsTest, CallSizes) {
  for (const Json& one : Vectors("call_sizes")) {
    const CallSize size =
        CallSize().Within(one["message_bytes"], one["queued_bytes"], one["items_per_request"]);
    EXPECT_EQ(Json({size.slab_bytes, size.items}), one["size"]) << one;
  }
}

TEST(VectorsTest, SizesAndWindows) {
  for (const Json& one : Vectors("casts")) {
    const std::string orientation = one.value("orientation", "rowwise");
    Cast cast{{one.value("dequantize", false) ? Op::kDequantize : Op::kQuantize,
               ParseFormat(one["format"].get<std::string>()).value()},
              Window::Whole(one["shape"][0], one["shape"][1])};
    for (const ScaleLayout layout : kScaleLayouts) {
      if (NameOf(layout) == one.value("scale_layout", "")) cast.options.scale_layout = layout;
    }
    for (const FusedOp op : kFusedOps) {
      if (NameOf(op) == one.value("fused_op", "")) cast.kernel.fused = op;
    }
    if (orientation != "rowwise")
      cast.kernel.orientation =
          orientation == "both" ? Orientation::kBoth : Orientation::kTransposed;
    const std::vector<Window> windows =
        SliceWindow(cast.window, cast.WindowAlignment(), one["elements"]);
    Json extents, origins, ends;
    for (const Window& window : {windows.front(), windows.back()})
      ends.push_back({window.row, window.column, window.rows, window.columns});
    const Cast last{cast.kernel, windows.back(), cast.options};
    for (const Part part : std::span(kParts).subspan(kData)) {
      if (!cast.Uses(part) || part == kResidual || part == kWeight) continue;
      extents[NameOf(part)] = {cast.ExtentOf(part).rows, cast.ExtentOf(part).row_bytes};
      origins[NameOf(part)] = {last.OriginOf(part).rows, last.OriginOf(part).row_bytes};
    }
    const Json ours = {{"extents", extents},
                       {"windows", windows.size()},
                       {"first_and_last", ends},
                       {"origins_of_last", origins}};
    EXPECT_EQ(ours, one["gives"]) << one;
  }
}

TEST(VectorsTest, TokenFiles) {
  const TestFolder folder;
  for (const Json& one : Vectors("token_files")) {
    ASSERT_OK(ReplaceFile(folder / "tokens", one["text"].get<std::string>()));
    const auto file = TokenFile::Open(folder / "tokens");
    EXPECT_EQ(file.ok() ? Json((*file)->Tokens()) : Json(), one["tokens"]) << one;
    if (!file.ok()) {
      EXPECT_THAT(file, IsRefused("token")) << one;
    }
  }
}

}  // namespace
}  // namespace quantd
