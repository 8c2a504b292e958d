// What the cast RPCs take, refuse and give.
#include <set>

#include "tests/service/fixture.h"

namespace quantd {
namespace {

using Code = absl::StatusCode;

TEST_F(ServiceTest, ABadItemDoesNotFailItsNeighbours) {
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"format: 'int7'", "unknown format \"int7\""},
      {"input { shape: [2] }", "2 columns are not a multiple of the mxfp8 block, 32"},
      {"input { shape: [64] }", "values: has 128 bytes, and the shape needs 8192"},
      {"input { shape: [-32] }", "negative or too large"},
      {"input { shape: [4294967296, 4294967296] }", "negative or too large"},
      {"input { shape: [1099511627776] }", "over the limit"},
      {"input { shape: [1,1,1,1,1,1,1,1,1,1,1,1,1,1,32] }", "--max-rank"},
      {"input { window { row: 1 rows: 2 columns: 32 } }", "lie outside"},
      {"input { window { row: 9223372036854775807 rows: 9223372036854775807 } }", "lie outside"},
      {"input { window { rows: 2 columns: 16 } }", "multiple of 32"},
      {"input { plain { dtype: 9 } }", "dtype must be"},
      {"input { plain { values { row_pitch: 63 } } }", "row_pitch"},
      {"input { plain { values { row_pitch: 9223372036854775807 } } }", "row_pitch"},
      {"format: 'nvfp4' input { window { rows: 1 columns: 32 } }", "whole tensor's amax"},
      {"format: 'nvfp4' global_scale: 0", "global_scale must be"},
      {"format: 'nvfp4' global_scale: nan", "global_scale must be"},
      {"format: 'fp8-row' orientation: ORIENTATION_BOTH", "no transposed output"},
      {"orientation: ORIENTATION_TRANSPOSED", "2 rows are not a multiple"},
      {"orientation: 7", "does not know orientation"},
      {"amax: 1", "takes no amax"},
      {"data { content: 'x' }", "takes no content"},
      {"transposed_data { file { path: '/x' } }", "no such buffer"},
      {"data { file { transposed: true } }", "only plain values"},
      {"input { plain { values { file { transposed: true } row_pitch: 3 } } }", "32 rows of 4"},
      {"data { file { path: '/x' } }", "files need a Unix socket"},
  };
  v1::QuantizeRequest request;
  for (const auto& [change, cause] : faults) {
    *request.add_items() = Mxfp8Item(2);
    (*request.add_items() = Mxfp8Item(2)).MergeFrom(FromText<v1::QuantizeItem>(change));
  }
  ASSERT_OK_AND_ASSIGN(const v1::QuantizeResponse response, Send(*tcp_, request));
  for (int i = 0; const auto& [change, cause] : faults) {
    EXPECT_EQ(response.results(i++).data(), std::string(64, '\x7C'));
    EXPECT_THAT(response.results(i).error().message(), testing::HasSubstr(cause)) << change;
    EXPECT_TRUE(response.results(i++).data().empty());
  }
  EXPECT_OK(Send(*tcp_, {}));
}

TEST_F(ServiceTest, TakesRowsWithGaps) {
  v1::QuantizeItem item = Mxfp8Item(2);
  v1::Buffer& values = *item.mutable_input()->mutable_plain()->mutable_values();
  values.set_content(
      absl::Cord(std::string(64, '\x3F') + "\xFF\xFF\xFF" + std::string(64, '\x3F')));
  values.set_row_pitch(67);
  ASSERT_OK_AND_ASSIGN(const v1::QuantizeResult result, Quantize(item));
  EXPECT_EQ(result.data(), std::string(64, '\x7C'));
  EXPECT_EQ(result.format(), "mxfp8:rceil");
}

TEST_F(ServiceTest, AQuantizedInputIsDequantizedToBf16First) {
  // E4M3 1.5 under a scale of 4 is 6, which is E2M1's code 7 under a scale of 1.
  const std::string input =
      absl::StrCat("input { shape: [32] quantized { format: 'mxfp8' data { content: '",
                   std::string(32, '\x3C'), "' } scale { content: '\\201' } } }");
  ASSERT_OK_AND_ASSIGN(v1::QuantizeResult result,
                       Quantize(FromText<v1::QuantizeItem>(input + " format: 'mxfp4'")));
  EXPECT_EQ(result.data(), std::string(16, '\x77'));
  EXPECT_EQ(result.scale(), "\x7F");

  ASSERT_OK_AND_ASSIGN(result,
                       Quantize(FromText<v1::QuantizeItem>(
                           input + " format: 'nvfp4' measure_error: true discard_output: true")));
  EXPECT_TRUE(result.data().empty());
  EXPECT_EQ(result.global_scale(), 6.0F / 2688);
  EXPECT_EQ(result.error_sums().signal(), 32 * 36);
  EXPECT_LT(result.error_sums().worst(), 1e-6);

  grpc::ClientContext amax_context;
  v1::AmaxResponse amax;
  ASSERT_OK(FromGrpc(
      tcp_->stub().Amax(&amax_context, FromText<v1::AmaxRequest>("items {" + input + "}"), &amax)));
  EXPECT_EQ(amax.results(0).amax(), 6);

  auto compare = FromText<v1::DequantizeRequest>("items {" + input +
                                                 " dtype: DATA_TYPE_F32 measure_error: true }");
  compare.mutable_items(0)->mutable_values()->set_content(absl::Cord(std::string(128, '\0')));
  grpc::ClientContext compare_context;
  v1::DequantizeResponse compared;
  ASSERT_OK(FromGrpc(tcp_->stub().Dequantize(&compare_context, compare, &compared)));
  EXPECT_EQ(compared.results(0).error_sums().noise(), 32 * 36);
}

TEST_F(ServiceTest, AProbeOverOpenTcpLearnsNothingOfAFile) {
  const std::string path = std::filesystem::canonical(folder_.path()) / "file";
  ASSERT_OK(ReplaceFile(path, "private"));
  v1::ProbeRequest request;
  request.mutable_file()->set_path(path);
  for (const Connection* connection : {unix_.get(), tcp_.get()}) {
    grpc::ClientContext context;
    v1::ProbeResponse response;
    ASSERT_OK(FromGrpc(connection->stub().Probe(&context, request, &response)));
    EXPECT_EQ(response.sample_digest().empty(), connection == tcp_.get());
    EXPECT_EQ(response.has_obstacle(), connection == tcp_.get());
  }
}

TEST_F(ServiceTest, FileBuffersStayInsideTheirFile) {
  const std::string path = std::filesystem::canonical(folder_.path()) / "file";
  ASSERT_OK(ReplaceFile(path, std::string(80, '.')));
  v1::QuantizeItem item = Mxfp8Item(2);
  item.mutable_data()->set_row_pitch(40);
  v1::FileRange& range = *item.mutable_data()->mutable_file();
  range.set_path(path);
  for (const uint64_t offset : {uint64_t{9}, uint64_t{81}, uint64_t{1} << 63, ~uint64_t{0}}) {
    range.set_offset(offset);
    EXPECT_THAT(Quantize(item), IsRefused("outside"));
  }
  range.set_offset(8);
  ASSERT_OK(Quantize(item));
  const std::string row = std::string(8, '.') + std::string(32, '\x7C');
  EXPECT_EQ(ReadFile(path, 100).value(), row + row);
  range.set_modified_ns(1);
  EXPECT_THAT(Quantize(item),
              Fails(Code::kFailedPrecondition, "not the file that the client sees"));
}

TEST_F(ServiceTest, ReadsAFileThatHoldsTheTranspose) {
  // Neither side is a whole number of vectors or of bands, and the stored rows have gaps.
  constexpr int kRows = 13, kColumns = 71;
  const std::string path = std::filesystem::canonical(folder_.path()) / "file";
  for (const int size : {2, 4}) {
    const int pitch = kRows * size + 3;
    std::string rows, stored((kColumns - 1) * pitch + kRows * size, '\xFF');
    for (int i = 0; i < kRows * kColumns; ++i) {
      const std::string value = std::string(size - 1, static_cast<char>(i * 7)) + '\x3F';
      rows += value;
      stored.replace(i % kColumns * pitch + i / kColumns * size, size, value);
    }
    ASSERT_OK(ReplaceFile(path, stored));
    auto item = FromText<v1::QuantizeItem>(
        absl::StrCat("format: 'fp8-row' input { shape: [", kRows, ", ", kColumns,
                     "] plain { dtype: ", size == 2 ? "DATA_TYPE_BF16" : "DATA_TYPE_F32", " } }"));
    v1::Buffer& values = *item.mutable_input()->mutable_plain()->mutable_values();
    values.set_content(absl::Cord(rows));
    ASSERT_OK_AND_ASSIGN(const v1::QuantizeResult expected, Quantize(item));
    values.set_row_pitch(pitch);
    values.mutable_file()->set_path(path);
    values.mutable_file()->set_transposed(true);
    ASSERT_OK_AND_ASSIGN(const v1::QuantizeResult found, Quantize(item));
    EXPECT_EQ(found.data().size(), kRows * kColumns);
    EXPECT_EQ(found.data(), expected.data());
    EXPECT_EQ(found.scale(), expected.scale());
    values.mutable_file()->set_offset(1);
    EXPECT_THAT(Quantize(item), IsRefused("outside"));
  }
}

TEST_F(ServiceTest, WorkSpreadsOverDevicesUnlessOneIsNamed) {
  v1::QuantizeRequest request;
  for (int i = 0; i < 4; ++i) *request.add_items() = Mxfp8Item(20'000);
  ASSERT_OK_AND_ASSIGN(const v1::QuantizeResponse response, Send(*tcp_, request));
  std::multiset<std::string> used;
  for (const auto& result : response.results()) used.insert(result.device());
  EXPECT_THAT(used, testing::ElementsAre("GPU-0", "GPU-0", "GPU-1", "GPU-1"));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(Quantize(Mxfp8Item(1), "gpu-1")->device(), "GPU-1");
  EXPECT_THAT(Quantize(Mxfp8Item(1), "GPU-9"), Fails(Code::kNotFound, "GPU-9"));
}

TEST_F(ServiceTest, LimitsAreNamedAndTheBudgetComesBack) {
  Start({.max_message_bytes = 1 << 20, .max_queued_bytes = 1 << 20, .max_items = 2});
  v1::QuantizeRequest request;
  for (int i = 0; i < 3; ++i) *request.add_items() = Mxfp8Item(1);
  EXPECT_THAT(Send(*tcp_, request), IsRefused("--max-items"));
  EXPECT_THAT(Quantize(Mxfp8Item(12'000)), IsRefused("--max-queued-bytes"));
  auto held = StartHeld(Mxfp8Item(7000));
  EXPECT_THAT(Quantize(Mxfp8Item(7000)), Fails(Code::kResourceExhausted, "--max-queued-bytes"));
  EXPECT_EQ(CheckHealth(tcp_->address()), Health::SERVING);
  devices_[0]->Resume();
  EXPECT_OK(held.get());
  EXPECT_TRUE(Eventually([&] { return Quantize(Mxfp8Item(7000)).ok(); }));
}

TEST_F(ServiceTest, ExpiredWorkNeverLaunches) {
  auto held = StartHeld(Mxfp8Item(1));
  v1::QuantizeRequest request;
  request.set_device("GPU-0");
  *request.add_items() = Mxfp8Item(1);
  EXPECT_THAT(Send(*tcp_, request, std::chrono::milliseconds(200)),
              Fails(Code::kDeadlineExceeded, ""));
  // The daemon's copy of the deadline can be a little later than the client's.
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  devices_[0]->Resume();
  EXPECT_OK(held.get());
  EXPECT_OK(Quantize(Mxfp8Item(1), "GPU-0"));
  EXPECT_THAT(devices_[0]->launches(), testing::ElementsAre(1, 1));
}

TEST_F(ServiceTest, StoppingFinishesAcceptedWorkAndRefusesNew) {
  auto held = StartHeld(Mxfp8Item(1));
  auto stopped = std::async(std::launch::async, [&] { daemon_->Stop(std::chrono::minutes(1)); });
  EXPECT_TRUE(Eventually([&] { return CheckHealth(tcp_->address()) == Health::NOT_SERVING; }));
  EXPECT_THAT(Quantize(Mxfp8Item(1)), Fails(Code::kUnavailable, "stopping"));
  devices_[0]->Resume();
  EXPECT_OK(held.get());
  stopped.get();
}

TEST_F(ServiceTest, TransposedOutputHasNoMoreRowsThanTheKernelsCanCount) {
  const auto item = [](int64_t columns) {
    return FromText<v1::QuantizeItem>(
        absl::StrCat("format: 'fp8-group' orientation: ORIENTATION_TRANSPOSED input { shape: [1, ",
                     columns, "] plain { dtype: DATA_TYPE_BF16 } }"));
  };
  EXPECT_THAT(Quantize(item((int64_t{1} << 32) + 128)), IsRefused("for transposed output"));
  EXPECT_THAT(Quantize(item((int64_t{1} << 32) - 128)), IsRefused("values: has 0 bytes"));
}

TEST_F(ServiceTest, ABenchmarkLetsCallsThroughAndCanBeCancelled) {
  v1::BenchmarkRequest request;
  for (int i = 0; i < 10'000; ++i)
    *request.add_cases() = FromText<v1::BenchmarkCase>(
        "operation: OPERATION_QUANTIZE format: 'mxfp8' dtype: DATA_TYPE_BF16 rows: 256 columns: "
        "1024");
  const auto first_row = [&](bool with_a_call) {
    grpc::ClientContext context;
    const auto reader = tcp_->stub().Benchmark(&context, request);
    v1::BenchmarkResponse row;
    const bool started = reader->Read(&row);
    if (with_a_call) {
      EXPECT_OK(Quantize(Mxfp8Item(1), "GPU-0"));
    }
    context.TryCancel();
    reader->Finish();
    return started && row.seconds_size() == 10;
  };
  EXPECT_TRUE(first_row(true));
  // A device runs one benchmark at a time, so this shows that the first has ended.
  bool again = false;
  EXPECT_TRUE(Eventually([&] { return again = again || first_row(false); }));
}

TEST(DaemonOptionsTest, OnlyLoopbackIsOpenWithoutInsecure) {
  for (const char* address : {"127.0.0.1:0", "127.8.0.1:7470", "localhost:1", "[::1]:1"})
    EXPECT_OK(DaemonOptions{.listen = {address}}.Check());
  for (const char* address : {"0.0.0.0:7470", "[::]:7470", "127.example.com:1"}) {
    EXPECT_THAT(DaemonOptions{.listen = {address}}.Check(), IsRefused("--insecure"));
    const auto check = [&](const AccessOptions& access) {
      return DaemonOptions{.listen = {address}, .access = access}.Check();
    };
    EXPECT_OK(check({.insecure = true}));
    EXPECT_OK(check({"cert", "key", "ca"}));
    EXPECT_OK(check({"cert", "key", "", "token"}));
    EXPECT_THAT(check({"cert", "key"}), IsRefused("--tls-client-ca or --token-file"));
    EXPECT_THAT(check({.token_file = "token", .insecure = true}), IsRefused("in the clear"));
  }
  EXPECT_THAT(DaemonOptions{.listen = {"7470"}}.Check(), IsRefused("HOST:PORT"));
}

}  // namespace
}  // namespace quantd
