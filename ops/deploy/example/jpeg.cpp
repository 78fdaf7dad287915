// JPEG through libjpeg, whose defaults are Pillow's too.
#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <set>

#include <jpeglib.h>
// This one needs the one above.
#include <jerror.h>

#include "image_file.h"

namespace {

// libjpeg reports an error by a longjmp, so whatever has a destructor lives here.
struct JpegDecoder {
  jpeg_decompress_struct info{};
  jpeg_error_mgr errors;
  std::jmp_buf on_error;
  Image image;
  std::string exif, xmp;

  ~JpegDecoder() { jpeg_destroy_decompress(&info); }

  [[noreturn]] static void stop(j_common_ptr info) {
    std::longjmp(static_cast<JpegDecoder*>(info->client_data)->on_error, 1);
  }

  // A profile comes in parts, each after its number and their count.
  void read_markers() {
    using namespace std::string_view_literals;
    std::multiset<std::string_view> parts;
    for (jpeg_saved_marker_ptr marker = info.marker_list; marker; marker = marker->next) {
      std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      const auto take = [&](std::string_view start) {
        return data.substr(0, start.size()) == start && (data.remove_prefix(start.size()), true);
      };
      if (take("Exif\0\0"sv)) exif += data;
      else if (take("http://ns.adobe.com/xap/1.0/\0"sv)) xmp = data;
      else if (take("ICC_PROFILE\0"sv) && data.size() >= 2) parts.insert(data);
    }
    if (!parts.empty() && std::uint8_t((*parts.begin())[1]) == parts.size())
      for (const std::string_view part : parts) image.profile += part.substr(2);
  }

  bool decode(std::string_view file, int least_side) {
    info.err = jpeg_std_error(&errors), info.client_data = this;
    errors.error_exit = stop;
    // libjpeg would only warn of a truncated file, and make the rest grey.
    errors.emit_message = [](j_common_ptr info, int) {
      if (info->err->msg_code == JWRN_JPEG_EOF) stop(info);
    };
    if (setjmp(on_error)) return false;
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&info, JPEG_APP0 + 1, 0xffff), jpeg_save_markers(&info, JPEG_APP0 + 2, 0xffff);
    jpeg_read_header(&info, TRUE);
    if (info.num_components == 4) throw std::runtime_error("it is a CMYK JPEG; save it as RGB");
    read_markers();
    image.is_grey = info.num_components == 1;
    const unsigned spare = least_side ? std::min(info.image_width, info.image_height) / least_side : 1;
    info.scale_num = 1, info.scale_denom = spare >= 8 ? 8 : spare >= 4 ? 4 : spare >= 2 ? 2 : 1;
    jpeg_calc_output_dimensions(&info);
    image.allocate(info.output_width, info.output_height);
    info.out_color_space = JCS_RGB;
    jpeg_start_decompress(&info);
    while (info.output_scanline < info.output_height) {
      JSAMPROW row = image.row(info.output_scanline);
      jpeg_read_scanlines(&info, &row, 1);
    }
    return true;
  }
};

}  // namespace

Image decode_jpeg(std::string_view file, int least_side) {
  JpegDecoder decoder;
  if (decoder.decode(file, least_side)) {
    turn_upright(decoder.image, decoder.exif, decoder.xmp);
    return std::move(decoder.image);
  }
  char message[JMSG_LENGTH_MAX];
  decoder.errors.format_message(reinterpret_cast<j_common_ptr>(&decoder.info), message);
  throw std::runtime_error(message);
}
