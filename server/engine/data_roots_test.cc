#include "server/engine/data_roots.h"

#include "base/testing.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

TEST(DataRootsTest, OpensOnlyRegularFilesBeneathARoot) {
  const TestFolder temporary;
  const fs::path top = fs::canonical(temporary.path());
  fs::create_directories(top / "root/a/locked");
  fs::create_directories(top / "root2");
  for (const char* name : {"root/a/file", "root/a/locked/file", "root2/file"})
    ASSERT_OK(ReplaceFile(top / name, "x"));
  fs::create_symlink(top / "root2/file", top / "root/link");
  fs::create_symlink(top / "root2", top / "root/folder_link");
  ASSERT_EQ(mkfifo((top / "root/pipe").c_str(), 0600), 0);
  ASSERT_OK_AND_ASSIGN(const DataRoots roots,
                       DataRoots::Open({top / "root", top / "root/a/locked:ro"}));

  EXPECT_OK(roots.OpenFile(top / "root/a/file", true));
  EXPECT_OK(roots.OpenFile(top / "root/a/locked/file", false));
  for (const char* name : {"root2/file", "root/../root2/file", "root/link", "root/folder_link/file",
                           "root/pipe", "root/a", "root/a/locked/file", "root/a/./locked/file"}) {
    EXPECT_THAT(roots.OpenFile(top / name, true), Fails(absl::StatusCode::kPermissionDenied, name));
  }
  EXPECT_FALSE(roots.OpenFile(top.native() + "/root/a//locked/file", true).ok());
  EXPECT_THAT(roots.OpenFile(top / "root/new", true), IsRefused("No such file"));
  EXPECT_FALSE(fs::exists(top / "root/new"));
  EXPECT_THAT(DataRoots::Open({top / "absent"}), IsRefused("--data-root"));
}

TEST(DataRootsTest, NoRootOpensTheDaemonsOwnFiles) {
  const TestFolder temporary;
  const fs::path top = fs::canonical(temporary.path());
  fs::create_directories(top / "state");
  for (const char* name : {"token", "tokens", "state/job"}) ASSERT_OK(ReplaceFile(top / name, "x"));
  ASSERT_OK_AND_ASSIGN(const DataRoots roots,
                       DataRoots::Open({top}, {top / "token", top / "./state"}));
  EXPECT_OK(roots.OpenFile(top / "tokens", false));
  for (const char* name : {"token", "state/job"})
    EXPECT_THAT(roots.OpenFile(top / name, false),
                Fails(absl::StatusCode::kPermissionDenied, "own"));
  for (const char* rest : {"//token", "/./token", "/state/../token", "/state//job"})
    EXPECT_FALSE(roots.OpenFile(top.native() + rest, false).ok()) << rest;
}

}  // namespace
}  // namespace quantd
