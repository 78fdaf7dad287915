/* Classifies images with a model that `lit-shift export --format cpp` wrote.
 *
 * Any number of threads may use one model at once, until lit_shift_free. A call that fails returns
 * NULL or -1, and lit_shift_error says why. */
#ifndef LIT_SHIFT_H
#define LIT_SHIFT_H

#include <stddef.h>
#include <stdint.h>

#define LIT_SHIFT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lit_shift_model lit_shift_model;

/* Reads and checks a model.bin. A call then computes on up to `threads` threads, from 1 to 256, of
 * which the caller's is one. Results do not depend on their number. */
LIT_SHIFT_API lit_shift_model* lit_shift_load(const char* path, int threads);

/* Ends the model's threads and frees it. NULL is ignored. */
LIT_SHIFT_API void lit_shift_free(lit_shift_model* model);

LIT_SHIFT_API int lit_shift_num_classes(const lit_shift_model* model);

/* In UTF-8, and valid as long as the model. */
LIT_SHIFT_API const char* lit_shift_class_name(const lit_shift_model* model, int index);

/* How validation read an image's colours, and so how yours should be read: "srgb" if it converted
 * them from the file's profile to sRGB, and "stored" if it took them as they were. */
LIT_SHIFT_API const char* lit_shift_colour(const lit_shift_model* model);

/* Returns 1 and writes the values that became 0 and 255, if the model was trained on grey images of
 * more than 8 bits. Scale yours between them, round and clip. Otherwise returns 0. */
LIT_SHIFT_API int lit_shift_grey_range(const lit_shift_model* model, double* black, double* white);

/* 0 if validation decoded a JPEG whole. Otherwise it took the least of 1/8, 1/4, 1/2 and all of its
 * size that left both sides at least this long. */
LIT_SHIFT_API int lit_shift_least_jpeg_side(const lit_shift_model* model);

/* Resizes, crops and normalises an image as validation did, and writes each class's probability.
 *
 * `rgb` has `height` rows, from the top, which start `row_bytes` apart. Each has `width` pixels of
 * three bytes: red, green, blue. `num_classes` is the length of `probabilities`, and must be the
 * model's. Returns 0. */
LIT_SHIFT_API int lit_shift_classify(const lit_shift_model* model, const uint8_t* rgb, int width,
                                     int height, size_t row_bytes, float* probabilities,
                                     int num_classes);

/* The same for a colour photo that has a profile, which validation applied after scaling. Unless it is
 * NULL, `convert` gets your `context` and the `count` scaled pixels, which it turns into sRGB in place. */
typedef void (*lit_shift_converter)(void* context, uint8_t* rgb, size_t count);
LIT_SHIFT_API int lit_shift_classify_converted(const lit_shift_model* model, const uint8_t* rgb,
                                               int width, int height, size_t row_bytes,
                                               lit_shift_converter convert, void* context,
                                               float* probabilities, int num_classes);

/* The bare network, for input that you have prepared: [channels][height][width], of any height and
 * width. `num_classes` is the length of `logits`, and must be the model's. Returns 0. */
LIT_SHIFT_API int lit_shift_forward(const lit_shift_model* model, const float* input, int channels,
                                    int height, int width, float* logits, int num_classes);

/* "avx512", "avx2" or "baseline", which is SSE2 or NEON: the widest that the processor has, unless
 * the environment variable LIT_SHIFT_ISA names a narrower one. */
LIT_SHIFT_API const char* lit_shift_instruction_set(void);

/* Why this thread's last failed call failed. Valid until its next failure. */
LIT_SHIFT_API const char* lit_shift_error(void);

#ifdef __cplusplus
}
#endif

#endif
