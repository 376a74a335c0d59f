#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "workspace.hpp"

namespace sheaf::test {

TEST_CASE_METHOD(Workspace, "folders and globs give sorted files, each once") {
  for (const char* name : {"b.txt", "a.txt", "é.md", "sub/deep/c.txt", "sub/d.md", ".hidden", ".git/e.txt"}) {
    write(std::filesystem::path("my [old] données") / name, name);
  }
  const auto found = [&](const std::string& pattern) { return tokens({"my [old] données/" + pattern}); };
  const Documents all = as_bytes({"a.txt", "b.txt", "sub/d.md", "sub/deep/c.txt", "é.md"});
  CHECK(found("") == all);
  CHECK_THAT(log, ContainsSubstring("left out: 2"));
  CHECK(found("**") == all);
  CHECK(found("**/*") == all);
  CHECK(found("**/*.txt") == as_bytes({"a.txt", "b.txt", "sub/deep/c.txt"}));
  CHECK(found("*/*.md") == as_bytes({"sub/d.md"}));
  CHECK(found("?.md") == as_bytes({"é.md"}));
  CHECK(found("[!a].txt") == as_bytes({"b.txt"}));
  CHECK(found(".hidden") == as_bytes({".hidden"}));
  CHECK(tokens({"my [old]*/b.txt", "*/a.txt"}) == as_bytes({"b.txt", "a.txt"}));
  CHECK(tokens({"*/a.txt", "*/a.txt"}) == as_bytes({"a.txt", "a.txt"}));
  CHECK_THAT(log, ContainsSubstring("read again: 1"));
}

TEST_CASE_METHOD(Workspace, "a source that gives no readable file is refused") {
  write("a.txt", "a");
  std::filesystem::create_directory(path() / "empty");
  for (const char* source : {"b.txt", "*.jsonl", "empty", "nowhere/**/*.txt", "a.txt/*"}) {
    CHECK_THAT(refusal({"a.txt", source}), ContainsSubstring(source));
  }
  write("links/a.txt", "a");
  std::filesystem::create_symlink("gone.txt", path() / "links/b.txt");
  CHECK_THAT(refusal({"links"}), ContainsSubstring("b.txt: No such file"));
  REQUIRE(::mkfifo((path() / "pipe").c_str(), 0600) == 0);
  CHECK_THAT(refusal({"pipe"}), ContainsSubstring("is a pipe"));
}

TEST_CASE_METHOD(Workspace, "a search follows links, but not in circles or into what Sheaf writes") {
  write("a/one.txt", "one");
  write("b/two.txt", "two");
  std::filesystem::create_directory_symlink("../b", path() / "a/to_b");
  std::filesystem::create_directory_symlink("../a", path() / "b/to_a");
  deck.data.cache = path() / "a/cache";
  deck.output.dir = write("a/runs/first/metrics.jsonl", "{\"step\": 1}").parent_path();
  for (int start = 0; start < 2; ++start) CHECK(tokens({"a"}) == as_bytes({"one", "two"}));
}

TEST_CASE_METHOD(Workspace, "many files need few descriptors") {
  std::vector<std::string> texts;
  for (int i = 0; i < 2000; ++i) {
    texts.push_back(fmt::format("{:04}", i));
    write("data/" + texts.back(), texts.back());
  }
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const rlimit few{600, usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
  CHECK((tokens({"data"}) == as_bytes(texts)));
  ::setrlimit(RLIMIT_NOFILE, &usual);
  CHECK(cache_files().size() == 1);
}

}  // namespace sheaf::test
