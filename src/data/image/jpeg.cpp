#include "data/image/decoder.hpp"

// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h's settings.
#include <jpeglib.h>
//
#include <jerror.h>

#include <array>
#include <string_view>

#include "core/error.hpp"

namespace sheaf {
namespace {

[[noreturn]] void on_error(j_common_ptr info) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  info->err->format_message(info, text.data());
  reject_input("{}", text.data());
}

/// libjpeg only warns where it makes pixels up. Stray bytes, odd markers and a missing end mark do no harm.
void on_message(j_common_ptr info, int level) {
  if (level >= 0) return;
  const int code = info->err->msg_code;
  const bool scans_are_missing =
      code == JWRN_JPEG_EOF && reinterpret_cast<j_decompress_ptr>(info)->progressive_mode != 0;
  if (scans_are_missing || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
      code == JWRN_MUST_RESYNC) {
    on_error(info);
  }
}

class Jpeg final : public PictureDecoder {
 public:
  Jpeg() {
    info_.err = jpeg_std_error(&errors_);
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    jpeg_create_decompress(&info_);
  }
  Jpeg(const Jpeg&) = delete;
  Jpeg& operator=(const Jpeg&) = delete;
  ~Jpeg() override { jpeg_destroy_decompress(&info_); }

  void read_header(std::FILE* file) {
    jpeg_stdio_src(&info_, file);
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
  }

  PictureSize size() const override { return {info_.image_width, info_.image_height}; }

  std::span<const std::uint8_t> exif() const override {
    constexpr std::string_view tag("Exif\0\0", 6);
    for (auto* marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      if (std::string_view(reinterpret_cast<const char*>(marker->data), marker->data_length)
              .starts_with(tag)) {
        return std::span(marker->data, marker->data_length).subspan(tag.size());
      }
    }
    return {};
  }

  std::vector<std::uint8_t> decode() override {
    const bool has_inks = info_.num_components == 4;
    info_.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&info_);
    const auto [width, height] = size();
    std::vector<std::uint8_t> values(3 * width * height);
    std::vector<std::uint8_t> inks(has_inks ? 4 * width : 0);
    for (Index y = 0; y < height; ++y) {
      std::uint8_t* const row = &values[3 * width * y];
      JSAMPROW target = has_inks ? inks.data() : row;
      jpeg_read_scanlines(&info_, &target, 1);
      // Files hold their inks as Photoshop does, with 255 for none.
      for (Index x = 0; has_inks && x < width; ++x) {
        for (Index c = 0; c < 3; ++c) row[3 * x + c] = (inks[4 * x + c] * inks[4 * x + 3] + 127) / 255;
      }
    }
    return values;
  }

 private:
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct info_{};
};

}  // namespace

std::unique_ptr<PictureDecoder> open_jpeg(std::FILE* file) {
  auto jpeg = std::make_unique<Jpeg>();
  jpeg->read_header(file);
  return jpeg;
}

}  // namespace sheaf
