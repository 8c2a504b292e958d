// Included before every file of a sanitized build. Abseil changes its layouts when it sees a
// sanitizer, but the prebuilt libraries have the plain ones.
#pragma once

#include "absl/base/config.h"

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
