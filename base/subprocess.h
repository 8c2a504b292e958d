#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace quantd {

struct Pipe {
  static absl::StatusOr<Pipe> Open();

  File read, write;
};

// A child whose stdout this process reads. It gets SIGTERM when this object is destroyed, and also
// when the thread that started it ends, however that happens. The destructor kills one that
// lingers.
class Subprocess {
 public:
  // `arguments[0]` is looked up on the PATH. The status is kNotFound if it cannot be run.
  // `variables` go into its environment, over this process's. With `read_errors`, its stderr is
  // read with its stdout, and not shown.
  static absl::StatusOr<Subprocess> Start(const std::vector<std::string>& arguments,
                                          const std::map<std::string, std::string>& variables = {},
                                          bool read_errors = false);
  Subprocess(Subprocess&& other) noexcept;
  Subprocess& operator=(Subprocess&&) = delete;
  ~Subprocess();

  // The next line of its output. Absent at the end, and once `stop`, which is asked several times a
  // second, says so.
  std::optional<std::string> ReadLine(const std::function<bool()>& stop = nullptr);

  // Its exit code, or 128 plus the signal that ended it.
  int Wait();

 private:
  Subprocess(pid_t pid, File output) : pid_(pid), output_(std::move(output)) {}

  pid_t pid_;
  File output_;
};

}  // namespace quantd
