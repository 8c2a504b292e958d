// The bytes that torchao, MSLK, FBGEMM and TransformerEngine give. tests/data/README.md describes
// the files.
#include "absl/strings/str_split.h"
#include "client/checkpoint/model/safetensors.h"
#include "tests/casts/harness.h"

namespace quantd {
namespace {

struct Golden {
  std::string name;
  File file = File::OpenToRead("tests/data/" + name + ".safetensors").value();
  Header header = ReadHeader(file).value();

  Bytes Read(const TensorEntry& tensor) const {
    Bytes bytes(tensor.bytes);
    EXPECT_OK(file.Read(tensor.offset, tensor.bytes, bytes.data()));
    return bytes;
  }
};

TEST_P(CastTest, GivesEveryGoldenTensor) {
  const Golden golden{"casts"};
  int compared = 0;
  for (const TensorEntry& expected : golden.header.tensors) {
    const std::vector<std::string> path = absl::StrSplit(expected.name, '/');
    if (path[0] == "input") continue;
    SCOPED_TRACE(expected.name);
    const TensorEntry& input = *golden.header.Find("input/" + path[1]);
    const Format format = Named(path[0]);
    const std::string& part = path[2];
    const HostCast job = Run({{{Op::kQuantize, format, WideType(input.dtype).value_or(DType::kF32)},
                               Window::OfShape(input.shape).value(),
                               {.scale_layout = SwizzledIf(part == "scale_swizzled")}},
                              {golden.Read(input)}});
    Bytes found = job.parts[part == "data" ? kData : kScale];
    const float global_scale = job.cast.GlobalScale(job.result);
    if (part == "global_scale") found = oracle::Store("f32", {global_scale});
    if (part == "dequantized") {
      found = Run(Dequantizing(format, DType::kF32, Window::OfShape(expected.shape).value(),
                               {job.parts[kData], job.parts[kScale], global_scale}))
                  .parts[kValues];
    }
    EXPECT_TRUE(SameBytes(found, golden.Read(expected)));
    // This is also what vouches for the oracle.
    EXPECT_TRUE(MatchesOracle(job));
    ++compared;
  }
  EXPECT_EQ(compared, 401);
}

TEST_P(CastTest, GivesTransformerEnginesBytes) {
  const Golden golden{"training"};
  int compared = 0;
  for (const TensorEntry& amaxes : golden.header.tensors) {
    const std::vector<std::string> path = absl::StrSplit(amaxes.name, '/');
    if (path.back() != "amax") continue;
    SCOPED_TRACE(amaxes.name);
    const TensorEntry& input = *golden.header.Find("input/" + path[1]);
    const size_t plus = path[0].find('+');
    const HostCast job = Run({{{.format = Named(path[0].substr(0, plus)),
                                .dtype = WideType(input.dtype).value_or(DType::kF32),
                                .orientation = Orientation::kBoth,
                                .hadamard = plus != std::string::npos},
                               Window::OfShape(input.shape).value()},
                              {golden.Read(input)}});
    for (const Part part : {kData, kScale, kTransposedData, kTransposedScale}) {
      const TensorEntry& expected =
          *golden.header.Find(absl::StrCat(path[0], "/", path[1], "/", NameOf(part)));
      EXPECT_TRUE(SameBytes(job.parts[part], golden.Read(expected))) << NameOf(part);
    }
    const uint32_t second = job.cast.kernel.hadamard ? job.result.transposed_amax : job.result.amax;
    EXPECT_TRUE(SameBytes(oracle::Store("f32", {FloatFrom(job.result.amax), FloatFrom(second)}),
                          golden.Read(amaxes)));
    EXPECT_TRUE(MatchesOracle(job));
    ++compared;
  }
  EXPECT_EQ(compared, 28);
}

}  // namespace
}  // namespace quantd
