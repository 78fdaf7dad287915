// From a file's colour profile to sRGB, by Little CMS, as in Pillow's ImageCms.
#include "image_file.h"

#if defined(HAVE_LCMS)
#include <lcms2.h>

std::shared_ptr<void> srgb_transform(const Image& image) {
  if (image.profile.empty()) return nullptr;
  using Profile = std::unique_ptr<void, decltype(&cmsCloseProfile)>;
  const Profile own(cmsOpenProfileFromMem(image.profile.data(), image.profile.size()), cmsCloseProfile);
  const Profile srgb(cmsCreate_sRGBProfile(), cmsCloseProfile);
  // A grey image has three equal channels here, of which two are skipped.
  const cmsUInt32Number layout = image.is_grey ? TYPE_GRAY_8 | EXTRA_SH(2) : TYPE_RGB_8;
  const cmsHTRANSFORM transform =
      own ? cmsCreateTransform(own.get(), layout, srgb.get(), TYPE_RGB_8, INTENT_PERCEPTUAL, 0) : nullptr;
  if (!transform) return nullptr;  // viewers too ignore a profile that is damaged, or is for other pixels
  return {transform, cmsDeleteTransform};
}

void convert_to_srgb(void* transform, std::uint8_t* rgb, std::size_t count) {
  cmsDoTransform(transform, rgb, rgb, count);
}
#else
std::shared_ptr<void> srgb_transform(const Image& image) {
  if (image.profile.empty()) return nullptr;
  throw std::runtime_error("it has a colour profile, and this build has no liblcms2; install it and run CMake again");
}

void convert_to_srgb(void*, std::uint8_t*, std::size_t) {}
#endif
