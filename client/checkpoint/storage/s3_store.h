// S3 and the stores that speak its protocol, through the AWS SDK.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/checkpoint/storage/store.h"

namespace quantd {

// It sends nothing yet.
std::shared_ptr<const Store> OpenS3Store(const std::string& bucket);

// Where the SDK looks for settings and credentials. Some may be empty, or not there.
std::vector<std::string> AwsSettingsFiles();

}  // namespace quantd
