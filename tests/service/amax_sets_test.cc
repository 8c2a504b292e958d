// Items and jobs that are cast under one amax.
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "client/client.h"
#include "tests/service/fixture.h"

namespace quantd {
namespace {

constexpr int64_t kRows = 256, kColumns = 512, kWindowBytes = kRows * kColumns * sizeof(float);
constexpr int kWindows = 8;

// The largest magnitude of window `i` is i + 1.
std::vector<float> Values() {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  std::vector<float> values(kWindows * kRows * kColumns);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  for (int i = 0; i < kWindows; ++i) values[i * kRows * kColumns + 7] = static_cast<float>(-i - 1);
  return values;
}

class AmaxSetTest : public ServiceTest {
 protected:
  void SetUp() override {
    Start({});
    Save();
  }

  void Save() const {
    ASSERT_OK(WriteNamedFile(
        path_, {reinterpret_cast<const char*>(values_.data()), values_.size() * sizeof(float)}));
  }

  v1::QuantizeItem WindowItem(int index, const std::string& more) const {
    return FromText<v1::QuantizeItem>(absl::StrCat(
        "format: 'nvfp4' measure_error: true input { shape: [", kWindows * kRows, ", ", kColumns,
        "] window { row: ", index * kRows, " rows: ", kRows, " columns: ", kColumns,
        " } plain { dtype: DATA_TYPE_F32 values { file { path: '", path_.native(),
        "' offset: ", index * kWindowBytes, " } } } } ", more));
  }

  // The even windows are a set, the odd ones but the last are another, and that has its own amax.
  v1::QuantizeRequest TwoSets() const {
    v1::QuantizeRequest request;
    for (int i = 0; i < kWindows - 1; ++i)
      *request.add_items() = WindowItem(i, absl::StrCat("amax_set: ", i % 2 == 0 ? 9 : 4));
    *request.add_items() = WindowItem(kWindows - 1, "amax: 8");
    return request;
  }

  void ExpectTwoSetsRight(const absl::StatusOr<v1::QuantizeResponse>& response) const {
    ASSERT_OK(response);
    for (int i = 0; i < kWindows; ++i) {
      const int amax = i == kWindows - 1 ? 8 : 7 - i % 2;
      ASSERT_OK_AND_ASSIGN(const auto alone, Quantize(WindowItem(i, absl::StrCat("amax: ", amax))));
      const v1::QuantizeResult& result = response->results(i);
      ASSERT_OK(FromItemError(result.error()));
      EXPECT_TRUE(result.data() == alone.data() && result.scale() == alone.scale()) << i;
      EXPECT_EQ(result.global_scale(), alone.global_scale());
      EXPECT_EQ(result.amax(), i == kWindows - 1 ? 0 : i + 1);
      EXPECT_NEAR(result.error_sums().noise() / alone.error_sums().noise(), 1, 1e-6);
    }
  }

  // The windows that the daemon has read.
  double WindowsRead() const {
    for (const auto& family : daemon_->engine().metrics().registry()->Collect()) {
      for (const auto& metric : family.metric) {
        const auto has = [&](const std::string& value) {
          return std::ranges::count(metric.label, value, &prometheus::ClientMetric::Label::value);
        };
        if (family.name == "quantd_transfer_bytes_total" && has("file") == 1 && has("in") == 1)
          return metric.counter.value / kWindowBytes;
      }
    }
    return 0;
  }

  std::vector<float> values_ = Values();
  const std::filesystem::path path_ = folder_ / "values";
};

TEST_F(AmaxSetTest, ValuesAreReadOnceAsFarAsTheyFit) {
  // The second device's share of the seven is not fixed, so the request names the first.
  v1::QuantizeRequest request = TwoSets();
  request.set_device("GPU-0");
  for (const auto& [room, read] : {std::pair(7, 8), {3, 12}, {0, 15}}) {
    Start({.max_retained_bytes = room * kWindowBytes});
    absl::StatusOr<v1::QuantizeResponse> response;
    for (int sent = 1; sent <= 2; ++sent) {
      response = Send(*unix_, request);
      EXPECT_EQ(WindowsRead(), sent * read) << room;
    }
    ExpectTwoSetsRight(response);
  }
}

TEST_F(AmaxSetTest, ARequestMayHaveMoreValuesThanTheBudget) {
  Start({.max_queued_bytes = 4 * kWindowBytes + (1 << 18)});
  const absl::StatusOr<v1::QuantizeResponse> response = Send(*unix_, TwoSets());
  Start({});
  ExpectTwoSetsRight(response);
}

TEST_F(AmaxSetTest, ADeviceMayBeLostAtAnyLaunch) {
  int losses = 0;
  for (int last = 0; last < 16; ++last) {
    // One item runs at a time, on the devices in turn.
    Start({.max_queued_bytes = 16 * kWindowBytes});
    devices_[0]->before_launch = [last, count = std::make_shared<std::atomic<int>>()] {
      return (*count)++ < last ? absl::OkStatus() : absl::DataLossError("illegal address");
    };
    const absl::StatusOr<v1::QuantizeResponse> response = Send(*unix_, TwoSets());
    losses += daemon_->engine().LossOf(0).ok() ? 0 : 1;
    ExpectTwoSetsRight(response);
  }
  // More than there are amaxes, so some came during the casts.
  EXPECT_GT(losses, 7);
}

TEST_F(AmaxSetTest, AnItemThatFailsTakesItsOwnSetWithIt) {
  const std::vector<std::pair<std::string, std::string>> faults = {
      {"input { plain { values { file { offset: 1000000000 } } } }", "lie outside"},
      {"format: 'int7'", "unknown format"},
      {"format: 'mxfp4'", "amax_set is for fp8-tensor and nvfp4"},
      {"amax: 1", "amax_set is for"},
      {"global_scale: 1", "amax_set is for"},
      {"input { silu_mul {} }", "amax_set is for"},
  };
  for (const auto& [change, cause] : faults) {
    v1::QuantizeRequest request = TwoSets();
    request.mutable_items(2)->MergeFrom(FromText<v1::QuantizeItem>(change));
    ASSERT_OK_AND_ASSIGN(const v1::QuantizeResponse response, Send(*unix_, request));
    ASSERT_EQ(response.results_size(), request.items_size());
    for (int i = 0; const v1::QuantizeResult& result : response.results()) {
      const absl::Status status = FromItemError(result.error());
      if (i % 2 == 0) {
        EXPECT_THAT(status, IsRefused(cause));
        EXPECT_EQ(status.message().starts_with("item 2 of its amax_set"), i != 2);
      } else {
        EXPECT_OK(status);
      }
      ++i;
    }
  }
}

TEST_F(AmaxSetTest, AnInfinitySpoilsItsWholeSet) {
  values_[2 * kRows * kColumns] = std::numeric_limits<float>::infinity();
  Save();
  for (const char* format : {"nvfp4", "nvfp4:search", "fp8-tensor"}) {
    v1::QuantizeRequest request = TwoSets();
    for (v1::QuantizeItem& item : *request.mutable_items()) item.set_format(format);
    ASSERT_OK_AND_ASSIGN(const v1::QuantizeResponse response, Send(*unix_, request));
    for (int i = 0; i < kWindows; ++i) {
      EXPECT_EQ(response.results(i).nonfinite(), i % 2 == 0) << format << i;
      EXPECT_EQ(std::isfinite(response.results(i).amax()), i != 2) << format << i;
    }
  }
}

// Slabs of the first size put the set in one call, and those of the second do not.
TEST_F(AmaxSetTest, JobsOfOneNameShareTheirAmax) {
  for (const int64_t slab_bytes : {kWindows * kWindowBytes, kWindowBytes / 2}) {
    ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect({.servers = {unix_->address()},
                                                               .slab_bytes = slab_bytes}));
    std::vector<float> values = values_;
    std::vector<Job> jobs;
    for (const char* set : {"a", "b", "a", "", ""}) {
      jobs.push_back({.name = absl::StrCat("w", jobs.size()),
                      .cast = {{Op::kQuantize, FormatOf<NvFp4>(), DType::kF32},
                               Window::Whole(kRows, kColumns)},
                      .places = {Place{InMemory{&values[jobs.size() * kRows * kColumns]}}},
                      .measuring = Measuring::kOnly,
                      .refuse_nonfinite = true,
                      .amax_set = set});
    }
    ASSERT_OK(client.Run(jobs));
    for (int i = 0; const float amax : {3.F, 2.F, 3.F, 4.F, 5.F})
      EXPECT_FLOAT_EQ(jobs[i++].global_scale, amax / (448 * 6));

    values[2 * kRows * kColumns] = std::bit_cast<float>(kQuietNanBits);
    EXPECT_THAT(client.Run(jobs).message(), testing::HasSubstr("w2 holds a NaN"));
  }
}

}  // namespace
}  // namespace quantd
