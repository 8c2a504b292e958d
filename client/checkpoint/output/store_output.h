// An output in a bucket: a prefix, or one object.
//
// A store cannot rename. So each file is sent as an upload to its own key that is left uncompleted,
// and that no reader sees. Publishing deletes the old config, completes them all, and puts the new
// config last. What a rerun or another part needs is in the bucket too: see StoreWorkspace.
#pragma once

#include <memory>

#include "client/checkpoint/output/output.h"

namespace quantd {

std::unique_ptr<Output> NewStoreOutput(std::shared_ptr<const Store> store,
                                       const Location& destination, const OutputOptions& options);

}  // namespace quantd
