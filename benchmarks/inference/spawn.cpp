// Runs a command, and prints its milliseconds and its peak resident kilobytes on the last line.
// A child's peak starts at its parent's, so Python cannot measure a small one itself.
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

int main(int, char** argv) {
  const auto start = std::chrono::steady_clock::now();
  pid_t child;
  int status;
  rusage usage;
  if (posix_spawn(&child, argv[1], nullptr, nullptr, argv + 1, environ) || wait4(child, &status, 0, &usage) < 0)
    return 1;
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;
  std::printf("%f %ld\n", taken.count(), usage.ru_maxrss);
  return status != 0;
}
