// The flags of the commands on checkpoints, each of which fills in a field of a JobSpec.
#pragma once

#include <functional>
#include <string>

#include "CLI/CLI.hpp"
#include "quantd/v1/job.pb.h"

namespace quantd {

// Adds a command with this name, help and example, and the flags that all such commands have.
using AddCommand =
    std::function<CLI::App&(const std::string&, const std::string&, const std::string&)>;

// Parsing then sets the one command of `spec` that was named.
void AddJobCommands(const AddCommand& add, v1::JobSpec& spec);

}  // namespace quantd
