// libFuzzer's entry for one target. Only scripts/fuzz defines SHEAF_FUZZ_TARGET.
#ifdef SHEAF_FUZZ_TARGET

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sheaf/error.hpp>

#include "target.hpp"

namespace {

const sheaf::fuzz::Target& target = sheaf::fuzz::SHEAF_FUZZ_TARGET;
const sheaf::test::TempDir scratch;

}  // namespace

extern "C" {

/// The first argument is the corpus' folder, which gets the seeds.
int LLVMFuzzerInitialize(int* count, char*** arguments) {
  if (*count < 2 || !std::filesystem::is_directory((*arguments)[1])) return 0;
  for (int number = 0; const std::string& seed : target.seeds(scratch))
    std::ofstream(std::string((*arguments)[1]) + "/seed-" + std::to_string(number++)) << seed;
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    target.run({reinterpret_cast<const char*>(data), size}, scratch);
  } catch (const sheaf::InputError&) {
  }
  return 0;
}

// AddressSanitizer does not see a read past the end of a mapped file, so `Mapping` gets a copy on the heap.
void* heap_mmap(void* /*address*/, std::size_t size, int /*protection*/, int /*flags*/, int file,
                off_t offset) {
  void* const copy = std::malloc(size);
  if (::pread(file, copy, size, offset) >= 0) return copy;
  std::free(copy);
  return MAP_FAILED;  // as for a folder
}

int heap_munmap(void* copy, std::size_t /*size*/) {
  std::free(copy);
  return 0;
}

int heap_madvise(void* /*copy*/, std::size_t /*size*/, int /*advice*/) { return 0; }
}

#endif
