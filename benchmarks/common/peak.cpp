// Nothing but independent float32 multiply-adds in registers. Returns how many it did.
typedef float Vec __attribute__((vector_size(LANES * 4)));

static double on_one_thread(long steps) {
  Vec sums[12], a = Vec{} + 1e-3f, b = a;
  for (int i = 0; i < 12; ++i) sums[i] = Vec{} + float(i);
  for (long step = 0; step < steps; ++step) {
    asm volatile("" : "+v"(a), "+v"(b));
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) sums[i] += a * b;
  }
  for (int i = 0; i < 12; ++i) asm volatile("" : : "v"(sums[i]));
  return 12.0 * LANES * steps;
}

extern "C" double multiply_adds(long steps, int threads) {
  double total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  total += on_one_thread(steps);
  return total;
}
