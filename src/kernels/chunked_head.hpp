#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace sheaf {

/// A head made of the backend's products and one cross-entropy kernel. The backend must outlive it.
std::unique_ptr<Head> make_chunked_head(Backend& backend, const HeadShape& shape);

}  // namespace sheaf
