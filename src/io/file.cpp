#include "io/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <system_error>

#include "core/error.hpp"
#include "io/source.hpp"

namespace sheaf {
namespace {

static_assert(std::endian::native == std::endian::little, "the binary formats are little-endian");

[[noreturn]] void cannot_read(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  reject_input("cannot read {}: {}", path.string(), cause);
}

[[noreturn]] void cannot_write(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot write {}: {}; set data.cache to a writable folder with room for the tokens", path.string(),
       cause);
}

}  // namespace

File File::to_read(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) cannot_read(path);
  File file(path, descriptor);
  if (std::filesystem::is_directory(path)) reject_input("cannot read {}: it is a folder", path.string());
  return file;
}

File File::to_write(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) cannot_write(path);
  return {path, descriptor};
}

File File::scratch(const std::filesystem::path& path) {
  // O_TMPFILE would do, but network file systems lack it.
  std::string name = path.string() + ".XXXXXX";
  const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) cannot_write(path);
  ::unlink(name.c_str());
  return {path, descriptor};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

static Index nanoseconds(const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

static struct stat status_of(const File& file) {
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) cannot_read(file.path());
  return status;
}

Index File::modified() const { return nanoseconds(status_of(*this).st_mtim); }

Index File::size() const { return status_of(*this).st_size; }

Index File::read(Index offset, std::span<char> buffer) const {
  Index done = 0;
  while (done < std::ssize(buffer)) {
    const Index count = ::pread(descriptor_, buffer.data() + done, buffer.size() - done, offset + done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) cannot_read(path_);
    if (count > 0) done += count;
  }
  return done;
}

void File::write(Index offset, std::string_view bytes) const {
  Index done = 0;
  while (done < std::ssize(bytes)) {
    const Index count = ::pwrite(descriptor_, bytes.data() + done, bytes.size() - done, offset + done);
    if (count < 0 && errno != EINTR) cannot_write(path_);
    if (count > 0) done += count;
  }
}

void File::commit(Index size) const {
  if (::ftruncate(descriptor_, size) != 0 || ::fsync(descriptor_) != 0) cannot_write(path_);
}

bool File::lock(bool wait) const {
  while (::flock(descriptor_, wait ? LOCK_EX : LOCK_EX | LOCK_NB) != 0) {
    if (errno != EINTR) return errno != EWOULDBLOCK;
  }
  return true;
}

bool File::is_at_its_path() const {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor_, &opened) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

Mapping::Mapping(const std::filesystem::path& path) {
  const File file = File::to_read(path);
  size_ = file.size();
  if (size_ == 0) return;
  void* address = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (address == MAP_FAILED && errno == ENOMEM) {
    fail("cannot map {}: raise `ulimit -v` or vm.max_map_count, or use fewer files", path.string());
  }
  if (address == MAP_FAILED) cannot_read(path);
  data_.reset(static_cast<char*>(address), [size = size_](char* data) { ::munmap(data, size); });
}

void Mapping::release() const {
  if (data_) ::madvise(data_.get(), size_, MADV_DONTNEED);
}

std::string read_file(const std::filesystem::path& path) {
  const File file = File::to_read(path);
  std::string content(file.size(), '\0');
  content.resize(file.read(0, content));
  return content;
}

Source::State state_of(const std::filesystem::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) cannot_read(file);
  if (S_ISDIR(status.st_mode)) reject_input("{} is a folder, not a file", file.string());
  if (!S_ISREG(status.st_mode)) {
    reject_input("{} is a pipe or a device; save the data to a file first", file.string());
  }
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

}  // namespace sheaf
