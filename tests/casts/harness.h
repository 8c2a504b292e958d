// Runs casts on each back end for the tests in this folder.
#pragma once

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/testing.h"
#include "kernels/cast.h"
#include "kernels/device.h"
#include "kernels/names.h"
#include "tests/casts/oracle.h"

namespace quantd {

using oracle::Bytes;
using oracle::Matrix;

// A cast with its parts in dense host buffers.
struct HostCast {
  Cast cast;
  PerPart<Bytes> parts;
  TaskResult result{};
  // On the device, each part starts this far past an aligned address, with this gap after a row.
  PerPart<int> shift{}, gap{};
};

HostCast Quantizing(Format format, DType dtype, const Matrix& input,
                    const CastOptions& options = {},
                    Orientation orientation = Orientation::kRowwise);
inline ScaleLayout SwizzledIf(bool swizzled) {
  return swizzled ? ScaleLayout::kSwizzled : ScaleLayout::kPlain;
}

HostCast Dequantizing(Format format, DType dtype, const Window& window,
                      const oracle::Quantized& input, bool swizzled = false);

Format Named(const std::string& format);
Matrix Filled(int64_t rows, int64_t columns, float value);
// Values that `dtype` holds exactly, with zeros, ties, outliers and the ends of the range.
Matrix Awkward(std::mt19937_64& random, int64_t rows, int64_t columns, DType dtype);

testing::AssertionResult SameBytes(const Bytes& found, const Bytes& expected);
// For a cast of a whole tensor that has run.
testing::AssertionResult MatchesOracle(const HostCast& job);

// The parameter names a back end. One that this machine lacks skips the test.
class CastTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }

  // Runs the casts together, in as few launches as they allow. Fails the test if a byte around or
  // between their rows changes.
  void RunAll(std::span<HostCast> jobs);
  HostCast Run(HostCast job);

 private:
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace quantd
