// JPEG through libjpeg, whose defaults are Pillow's too.
#include <csetjmp>
#include <cstdio>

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
  std::string exif;

  ~JpegDecoder() { jpeg_destroy_decompress(&info); }

  [[noreturn]] static void stop(j_common_ptr info) {
    std::longjmp(static_cast<JpegDecoder*>(info->client_data)->on_error, 1);
  }

  bool decode(std::string_view file) {
    info.err = jpeg_std_error(&errors), info.client_data = this;
    errors.error_exit = stop;
    // libjpeg would only warn of a truncated file, and make the rest grey.
    errors.emit_message = [](j_common_ptr info, int) {
      if (info->err->msg_code == JWRN_JPEG_EOF) stop(info);
    };
    if (setjmp(on_error)) return false;
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info, TRUE);
    if (info.num_components == 4) throw std::runtime_error("it is a CMYK JPEG; save it as RGB");
    for (jpeg_saved_marker_ptr marker = info.marker_list; marker && exif.empty(); marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.substr(0, 6) == std::string_view("Exif\0\0", 6)) exif = data.substr(6);
    }
    image.allocate(info.image_width, info.image_height);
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

Image decode_jpeg(std::string_view file) {
  JpegDecoder decoder;
  if (decoder.decode(file)) return upright(std::move(decoder.image), decoder.exif);
  char message[JMSG_LENGTH_MAX];
  decoder.errors.format_message(reinterpret_cast<j_common_ptr>(&decoder.info), message);
  throw std::runtime_error(message);
}
