#include "support/paths.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <string>
#include <system_error>

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;

fs::path from_environment(const char* variable, const char* otherwise) {
  const char* const value = std::getenv(variable);
  return fs::absolute(value != nullptr ? value : otherwise);
}

}  // namespace

fs::path source_dir() { return from_environment("SHEAF_SOURCE_DIR", SHEAF_SOURCE_DIR); }

fs::path program() { return from_environment("SHEAF_PROGRAM", SHEAF_PROGRAM); }

TempDir::TempDir() {
  std::string name = fs::temp_directory_path() / "sheaf-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempDir::write(const fs::path& name, std::string_view bytes) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream out;
  out.exceptions(std::ios::failbit | std::ios::badbit);
  out.open(file, std::ios::binary);
  out << bytes;
  out.close();
  return file;
}

}  // namespace sheaf::test
