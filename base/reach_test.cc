#include "base/reach.h"

#include <atomic>
#include <thread>

#include "base/testing.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

class ReachTest : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"root/locked/open", "root/private", "root2", "cache"})
      fs::create_directories(top_ / name);
    for (const char* name : {"root/file", "root/private/key", "root2/file", "cache/blob"})
      ASSERT_OK(ReplaceFile(top_ / name, name));
    ASSERT_OK_AND_ASSIGN(const Reach made,
                         Reach::Of({{At("root"), At("root/locked:ro"), At("root/locked/open"),
                                     "s3://b/out", "s3://b/in:ro", "s3://b/out/old/kept:ro"},
                                    {At("root/private/key")},
                                    At("cache")}));
    ASSERT_OK_AND_ASSIGN(reach_, Reach::FromJson(made.AsJson()));
  }

  std::string At(const std::string& name) const { return top_ / name; }

  const TestFolder folder_;
  const fs::path top_ = fs::canonical(folder_.path());
  Reach reach_;
};

TEST_F(ReachTest, TheInnermostPlaceSaysWhatMayBeWritten) {
  for (const std::string& text :
       {At("root/new/out"), At("root/locked/open/out"), std::string("s3://b/out/a")})
    EXPECT_OK(reach_.CheckWrite(text));
  for (const std::string& text : {At("root/locked/out"), At("root/new/../locked/./out"), At("root"),
                                  std::string("s3://b/in/a"), std::string("s3://b/out/old")}) {
    EXPECT_OK(reach_.CheckRead(text));
    EXPECT_THAT(reach_.CheckWrite(text), IsRefused("read-only")) << text;
  }
  EXPECT_TRUE(reach_.MayWriteBeside(*Location::Parse(At("root/out"))));
  EXPECT_FALSE(reach_.MayWriteBeside(*Location::Parse(At("root/locked/open"))));
}

TEST_F(ReachTest, ARefusalIsTheSameWhetherOrNotTheFileIsThere) {
  fs::create_symlink(top_ / "root2/file", top_ / "root/link");
  fs::create_symlink(top_ / "root2/absent", top_ / "root/broken");
  for (const char* name : {"root2/file", "root2/absent", "root/../root2/file", "root/link",
                           "root/broken", "cache/blob"})
    EXPECT_THAT(reach_.OpenToRead(At(name)), IsRefused(At(name) + " is, or leads, outside"));
  for (const char* text : {"s3://b/outer", "s3://b/out/../other", "s3://b", "s3://c/out"})
    EXPECT_THAT(reach_.CheckRead(text), IsRefused("no --allow-bucket")) << text;
}

TEST_F(ReachTest, ASecretIsOutOfReachByAnyName) {
  fs::create_hard_link(top_ / "root/private/key", top_ / "root/hard");
  fs::create_symlink("private/key", top_ / "root/soft");
  for (const char* name : {"root/private/key", "root/hard", "root/soft"})
    EXPECT_THAT(reach_.OpenToRead(At(name)), IsRefused("the daemon's own")) << name;
  EXPECT_THAT(reach_.CheckWrite(At("root/private")), IsRefused("the daemon's own"));
}

TEST_F(ReachTest, AModelFromTheHubReachesOnlyTheCache) {
  EXPECT_OK(reach_.CheckInput("someone/model"));
  EXPECT_OK(reach_.WithHubCache().OpenToRead(At("cache/blob")));
  EXPECT_THAT(reach_.WithHubCache().OpenToRead(At("root/file")), IsRefused("outside"));
  EXPECT_THAT(Reach::Of({})->CheckInput("someone/model"), IsRefused("--allow-hub"));
  EXPECT_THAT(reach_.CheckInput("model"), IsRefused("must be absolute"));
}

TEST_F(ReachTest, ARootThatHasBecomeALinkLeadsNowhere) {
  fs::remove(top_ / "root/locked/open");
  fs::create_symlink(top_ / "root2", top_ / "root/locked/open");
  ASSERT_OK_AND_ASSIGN(const Reach later, Reach::FromJson(reach_.AsJson()));
  EXPECT_THAT(later.CheckRead(At("root/locked/open/file")), IsRefused("outside"));
  EXPECT_OK(later.CheckRead(At("root/file")));
}

TEST_F(ReachTest, APlaceThatIsGivenBothWaysIsReadOnly) {
  EXPECT_THAT(Reach::Of({{At("root"), At("root:ro")}})->CheckWrite(At("root/new")),
              IsRefused("read-only"));
}

TEST_F(ReachTest, ALinkThatIsSwappedMeanwhileNeverLeadsOutside) {
  std::atomic<bool> done = false;
  std::jthread swapper([&] {
    for (int i = 0; !done; ++i) {
      fs::create_symlink(top_ / (i % 2 == 0 ? "root/file" : "root2/file"), top_ / "root/next");
      fs::rename(top_ / "root/next", top_ / "root/link");
    }
  });
  for (int opened = 0, tries = 0; opened < 2000 && tries < 1'000'000; ++tries) {
    const absl::StatusOr<File> file = reach_.OpenToRead(At("root/link"));
    if (!file.ok()) continue;
    ++opened;
    EXPECT_EQ(ReadFile(*file, 100).value_or(""), "root/file");
  }
  done = true;
}

}  // namespace
}  // namespace quantd
