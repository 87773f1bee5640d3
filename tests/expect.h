// Checks for the C++ tests. Bazel builds with no downloads, so there is no test framework.
#pragma once

#include <cstdio>
#include <cstdlib>

#define EXPECT(condition)                                                      \
  do {                                                                         \
    if (!(condition)) {                                                        \
      std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
      std::exit(1);                                                            \
    }                                                                          \
  } while (false)

#define RUN(test) (std::puts(#test), std::fflush(stdout), test)
