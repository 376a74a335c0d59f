#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "core/scalar.hpp"

namespace sheaf {

/// The most pixels in an image file.
inline constexpr Index pixel_limit = Index{1} << 28;

struct PictureSize {
  Index width = 0;
  Index height = 0;

  bool operator==(const PictureSize&) const = default;
};

/// 8-bit RGB, row by row.
struct Picture {
  PictureSize size;
  std::vector<std::uint8_t> values;
};

/// The upright size of a JPEG or PNG file, from its header. Throws an `InputError` that names the file.
PictureSize read_picture_size(const std::filesystem::path& file);

/// Upright, and on white where it is transparent.
Picture read_picture(const std::filesystem::path& file);

}  // namespace sheaf
