// Quantizes a matrix through a running daemon, and restores it.
//
//   ./bazelw run //client:example -- 127.0.0.1:7470
#include <cmath>
#include <cstring>
#include <iostream>
#include <vector>

#include "base/program.h"
#include "base/status_macros.h"
#include "client/client.h"

namespace {

absl::Status RoundTrip(const std::string& server) {
  QD_ASSIGN_OR_RETURN(const quantd::Client client, quantd::Client::Connect({.servers = {server}}));

  constexpr int64_t kRows = 1024, kColumns = 4096;
  std::vector<float> weight(kRows * kColumns);
  for (size_t i = 0; i < weight.size(); ++i) weight[i] = std::sin(static_cast<float>(i));

  const quantd::TensorView view{quantd::DType::kF32, kRows, kColumns, weight.data()};
  QD_ASSIGN_OR_RETURN(const auto quantized, client.Quantize({&view, 1}, "nvfp4"));
  QD_ASSIGN_OR_RETURN(const auto restored, client.Dequantize(quantized, quantd::DType::kF32));

  float second = 0;
  std::memcpy(&second, &restored[0][sizeof(float)], sizeof(float));
  std::cout << quantized[0].data.size() + quantized[0].scale.size() << " bytes; " << weight[1]
            << " came back as " << second << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  return quantd::RunProgram("example",
                            [&] { return RoundTrip(argc > 1 ? argv[1] : "127.0.0.1:7470"); });
}
