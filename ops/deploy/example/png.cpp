// PNG through libpng. As in Pillow, gamma is ignored.
#include <png.h>

#include <charconv>
#include <sstream>

#include "image_file.h"

namespace {

// libpng reports an error by a longjmp, so whatever has a destructor lives here.
struct PngDecoder {
  std::string_view unread;
  std::string error = "libpng cannot start";
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, stop, [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
  Image image;
  std::vector<png_byte> rgba;

  explicit PngDecoder(std::string_view file) : unread(file) {}
  ~PngDecoder() { png_destroy_read_struct(&png, &info, nullptr); }

  [[noreturn]] static void stop(png_structp png, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->error = message;
    png_longjmp(png, 1);
  }

  static void read(png_structp png, png_bytep to, std::size_t count) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread;
    if (count > unread.size()) png_error(png, "it is truncated");
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(to), count));
  }

  bool decode() {
    if (!info) return false;
    if (setjmp(png_jmpbuf(png))) return false;
    png_set_read_fn(png, this, read);
    png_read_info(png, info);
    // Predictor scales such a file by the record's grey_range, or by the range that it uses.
    if (png_get_bit_depth(png, info) > 8) png_error(png, "it has 16 bits a sample; save it with 8");
    image.is_grey = !(png_get_color_type(png, info) & PNG_COLOR_MASK_COLOR);
    png_set_expand(png), png_set_gray_to_rgb(png), png_set_add_alpha(png, 255, PNG_FILLER_AFTER);
    const int passes = png_set_interlace_handling(png);
    image.allocate(png_get_image_width(png, info), png_get_image_height(png, info));
    rgba.resize(image.rgb.size() / 3 * 4);
    for (int pass = 0; pass < passes; ++pass)
      for (std::size_t at = 0; at < rgba.size(); at += 4 * std::size_t(image.width))
        png_read_row(png, &rgba[at], nullptr);
    png_read_end(png, info);
    return true;
  }

  std::string text(std::string_view key) const {
    png_textp texts = nullptr;
    for (int i = png_get_text(png, info, &texts, nullptr); i--;)
      if (texts[i].key == key) return texts[i].text;
    return "";
  }

  // ImageMagick writes it as a text: an empty line, a name, a length, and lines of hexadecimal digits.
  std::string exif() const {
    png_uint_32 size = 0;
    png_bytep bytes = nullptr;
    if (png_get_eXIf_1(png, info, &size, &bytes)) return {bytes, bytes + size};
    std::istringstream raw(text("Raw profile type exif"));
    std::string data, skipped;
    raw >> skipped >> skipped;
    std::uint8_t byte = 0;
    for (char pair[2]; raw >> pair[0] >> pair[1]; data += char(byte)) std::from_chars(pair, pair + 2, byte, 16);
    return data;
  }

  std::string profile() const {
    png_charp name;
    int compression;
    png_uint_32 size = 0;
    png_bytep bytes = nullptr;
    png_get_iCCP(png, info, &name, &compression, &bytes, &size);
    return {bytes, bytes + size};
  }
};

}  // namespace

Image decode_png(std::string_view file) {
  PngDecoder decoder(file);
  if (!decoder.decode()) throw std::runtime_error(decoder.error);
  auto out = decoder.image.rgb.begin();
  for (auto in = decoder.rgba.begin(); in != decoder.rgba.end(); in += 4)
    for (int c = 0; c < 3; ++c) *out++ = (in[c] * in[3] + 255 * (255 - in[3]) + 127) / 255;
  decoder.image.profile = decoder.profile();
  turn_upright(decoder.image, decoder.exif(), decoder.text("XML:com.adobe.xmp"));
  return std::move(decoder.image);
}
