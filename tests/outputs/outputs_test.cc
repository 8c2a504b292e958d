// Resuming, parts, races and overwriting, which every kind of output must get right.
#include <future>

#include "tests/outputs/fixture.h"
#include "tests/outputs/held_store.h"

namespace quantd {
namespace {

using testing::IsEmpty;
constexpr auto kWrite = v1::JobStage::KIND_WRITE, kPublish = v1::JobStage::KIND_PUBLISH;
constexpr char kOverwrite[] = "overwrite: true ";

std::string Part(int index, int count = 3) {
  return absl::StrCat("shard: '", index, "/", count, "' ");
}

INSTANTIATE_TEST_SUITE_P(Every, OutputTest, KindsOf({"folder", "memory", "bucket"}), NameOfKind);

TEST_P(OutputTest, NothingIsSeenUntilAllIsAndNothingIsLeft) {
  AtStage look(kPublish, [&] {
    EXPECT_THAT(Visible(), IsEmpty());
    return false;
  });
  ASSERT_OK_AND_ASSIGN(const Json report, Run(Quantize("a"), &look));
  EXPECT_EQ(report["published"], true);
  EXPECT_EQ(report["copied"], Json::array({"empty.txt", "more/notes.txt"}));
  EXPECT_EQ(Visible().at("more/notes.txt"), "a");
  EXPECT_EQ(Visible(), Expected("a"));
  EXPECT_FALSE(HasLeftovers());
  EXPECT_THAT(Run(Quantize("a")), IsRefused("exists; give --overwrite"));
}

TEST_P(OutputTest, ARerunResumesThoughASlipCameBetween) {
  AtStage late(kPublish, [] { return true; }), early(kWrite, [] { return true; });
  EXPECT_THAT(Run(Quantize("a"), &late),
              Fails(absl::StatusCode::kCancelled, "the same command resumes"));
  EXPECT_THAT(Run(Quantize("b", kOverwrite), &early),
              Fails(absl::StatusCode::kCancelled, "interrupted"));
  ASSERT_OK_AND_ASSIGN(const Json report, Run(Quantize("a")));
  EXPECT_EQ(report["resumed_files"], kFiles);
  EXPECT_EQ(report["tensors"][0]["lossless"], true);
  EXPECT_EQ(Visible(), Expected("a"));
  EXPECT_FALSE(HasLeftovers());
}

TEST_P(OutputTest, AnotherJobTakesJustTheFinishedFilesThatItWouldWriteTheSame) {
  AtStage late(kPublish, [] { return true; });
  ASSERT_FALSE(Run(Quantize("a", "skip: 'l.0'"), &late).ok());
  ASSERT_OK_AND_ASSIGN(const Json report, Run(Quantize("a", kOverwrite)));
  EXPECT_EQ(report["resumed_files"], kFiles - 1);
  EXPECT_EQ(Visible(), Expected("a"));
  EXPECT_FALSE(HasLeftovers());
}

TEST_P(OutputTest, TheOldCheckpointStaysWholeUntilTheNewIsReady) {
  ASSERT_OK(Run(Quantize("c")));
  const Files old = Visible();
  EXPECT_THAT(Run(Quantize("nan", kOverwrite)), IsRefused("holds a NaN"));
  EXPECT_FALSE(HasLeftovers());
  ASSERT_OK(Run(Quantize("a", kOverwrite + Part(0))));
  AtStage look(kPublish, [&] {
    EXPECT_EQ(Visible(), old);
    return false;
  });
  ASSERT_OK(Run(Quantize("a", kOverwrite), &look));
  EXPECT_EQ(Visible(), Expected("a"));
}

TEST_P(OutputTest, AFileThatAppearsMeanwhileIsNeverReplaced) {
  for (const auto& [name, flags] : {std::pair{"config.json", ""}, {"thesis.txt", kOverwrite}}) {
    MoveOn();
    AtStage intrude(kPublish, [&] { return Write(name, "mine"), false; });
    EXPECT_THAT(Run(Quantize("a", flags), &intrude), IsRefused("the finished files are kept"));
    EXPECT_EQ(Visible(), (Files{{name, "mine"}}));
    Remove(name);
    EXPECT_EQ(Run(Quantize("a", flags)).value_or(Json())["resumed_files"], kFiles);
  }
}

TEST_P(OutputTest, OneFileIsReplacedOnlyWhenThatIsAsked) {
  AtStage intrude(kPublish, [&] { return Write("", "mine"), false; });
  EXPECT_THAT(Run(CastFile("a"), &intrude), IsRefused("exists; give --overwrite"));
  EXPECT_EQ(Visible(), (Files{{"", "mine"}}));
  EXPECT_THAT(Run(Quantize("a", kOverwrite)), IsRefused("is not a folder"));
  ASSERT_OK(Run(CastFile("a", kOverwrite)));
  EXPECT_EQ(Visible(), Expected("a", /*lone=*/true));
  EXPECT_FALSE(HasLeftovers());
  MoveOn();
  ASSERT_OK(Run(Quantize("a")));
  EXPECT_THAT(Run(CastFile("a", kOverwrite)), IsRefused("is not a file"));
}

TEST_P(OutputTest, NothingGoesUnderAFile) {
  ASSERT_OK(Run(Quantize("a")));
  const Files whole = Visible();
  const std::string own = std::exchange(key_, key_ + "/config.json/deep/er");
  for (const v1::JobSpec& spec : {Quantize("b", kOverwrite), CastFile("b", kOverwrite)})
    EXPECT_THAT(Run(spec), IsRefused(store_ ? "is not a folder" : "Not a directory"));
  key_ = own;
  EXPECT_EQ(Visible(), whole);
}

TEST_P(OutputTest, TheLastPartPublishesAndARepeatedPartDoesNothing) {
  for (const int part : {2, 0, 0, 1}) {
    EXPECT_THAT(Visible(), IsEmpty());
    ASSERT_OK_AND_ASSIGN(const Json report, Run(Quantize("a", Part(part))));
    EXPECT_EQ(report["complete"], part == 1);
    if (part != 1) {
      EXPECT_THAT(Run(Quantize("b", Part(1))), IsRefused("another source or other options"));
    }
  }
  for (const char* flags : {"", kOverwrite}) {
    ASSERT_OK_AND_ASSIGN(const Json again, Run(Quantize("a", Part(0) + flags)));
    EXPECT_EQ(Json::array({again["complete"], again["published"], again["written_files"]}),
              Json::array({true, false, 0}));
  }
  EXPECT_THAT(Run(Quantize("b", Part(0))), IsRefused("is not this job's whole output"));
  EXPECT_EQ(Visible(), Expected("a"));
  EXPECT_FALSE(HasLeftovers());
}

TEST_P(OutputTest, AnOutputThatHasBeenDamagedIsNotCalledComplete) {
  const Files whole = Expected("a");
  std::vector<std::function<void()>> damages = {[&] { Write("model.safetensors", "stale"); }};
  for (const auto& [name, content] : whole) {
    damages.emplace_back([&] { Remove(name); });
    damages.emplace_back([&] { Write(name, content.substr(0, content.size() - 1) + "\x7F"); });
  }
  for (const auto& damage : damages) {
    MoveOn();
    ASSERT_OK(Run(Quantize("a", Part(0, 1))));
    damage();
    EXPECT_THAT(Run(Quantize("a", Part(0))), IsRefused("is not this job's whole output"));
    for (int part = 0; part < 2; ++part)
      EXPECT_EQ(Run(Quantize("a", Part(part, 2) + kOverwrite)).value_or(Json())["complete"],
                part == 1);
    EXPECT_EQ(Visible(), whole);
  }
}

TEST_P(OutputTest, PartsThatRunAtOnceAndTwiceAllSucceed) {
  const Files whole = Expected("a");
  for (int round = 0; round < 6; ++round) {
    MoveOn();
    if (round % 2 == 1) {
      ASSERT_OK(Run(Quantize("c")));
    }
    std::vector<std::future<absl::StatusOr<Json>>> parts(6);
    for (int i = 0; i < std::ssize(parts); ++i) {
      parts[i] = std::async(std::launch::async, [&, i] {
        return Run(Quantize("a", Part(i % 3) + (round % 2 == 1 ? kOverwrite : "")));
      });
    }
    int published = 0;
    for (auto& part : parts) {
      ASSERT_OK_AND_ASSIGN(const Json report, part.get());
      published += report["published"] == true ? 1 : 0;
    }
    EXPECT_EQ(published, 1);
    EXPECT_EQ(Visible(), whole);
  }
}

TEST_P(OutputTest, OfTwoJobsOneSucceedsAndHasItsOwnOutput) {
  for (const auto stage : {kWrite, kPublish}) {
    for (const char* flags : {"", kOverwrite}) {
      MoveOn();
      bool second = false;
      AtStage race(stage, [&] { return second = Run(Quantize("b", flags)).ok(), false; });
      EXPECT_NE(Run(Quantize("a"), &race).ok(), second);
      EXPECT_EQ(Visible(), Expected(second ? "b" : "a"));
      EXPECT_FALSE(HasLeftovers());
    }
  }
}

// A store has no lock and no rename, so each of a job's writes is tried as the unlucky one.
using StoreTest = OutputTest;
INSTANTIATE_TEST_SUITE_P(Every, StoreTest, KindsOf({"memory", "bucket"}), NameOfKind);

TEST_P(StoreTest, AJobThatIsKilledAtAnyWriteLeavesNoMixtureAndIsFinished) {
  const Files old = Expected("b"), whole = Expected("a");
  for (const std::string flags : {"", kOverwrite}) {
    int fatal = 0;
    for (std::atomic<bool> killed = true; killed.exchange(false); ++fatal) {
      MoveOn();
      if (!flags.empty()) {
        ASSERT_OK(Run(Quantize("b")));
      }
      const auto dying = std::make_shared<HeldStore>(store_, [&](int write) {
        return write < fatal ? absl::OkStatus() : (killed = true, absl::UnavailableError("killed"));
      });
      const bool ended = Run(Quantize("a", flags), nullptr, dying).ok();
      if (const Files seen = Visible(); seen.contains("config.json") || ended) {
        ASSERT_TRUE(seen == whole || (seen == old && !ended)) << fatal;
      }
      if (killed) {
        ASSERT_OK(Run(Quantize("a", flags))) << fatal;
      }
      ASSERT_EQ(Visible(), whole) << fatal;
      ASSERT_FALSE(HasLeftovers()) << fatal;
    }
    EXPECT_GT(fatal, 20);
  }
}

TEST_P(StoreTest, AWriteThatIsHeldUpWhileAnotherJobRunsSpoilsNeither) {
  const Files first = Expected("a"), second = Expected("b");
  for (const std::string flags : {"", kOverwrite}) {
    int held = 0;
    for (std::atomic<bool> reached = true; reached.exchange(false); ++held) {
      MoveOn();
      if (!flags.empty()) {
        ASSERT_OK(Run(Quantize("c")));
      }
      bool rival = false;
      const auto slow = std::make_shared<HeldStore>(store_, [&](int write) {
        if (write == held) reached = true, rival = Run(Quantize("b", flags)).ok();
        return absl::OkStatus();
      });
      const bool own = Run(Quantize("a", flags), nullptr, slow).ok();
      // With --overwrite, one may have replaced the other after that had published.
      const Files seen = Visible();
      ASSERT_TRUE((own && seen == first) || (rival && seen == second))
          << held << " " << own << rival;
      ASSERT_FALSE(flags.empty() && own && rival) << held;
    }
    EXPECT_GT(held, 20);
  }
}

TEST_P(StoreTest, AnotherReleasesUnfinishedJobIsScratch) {
  Write(".quantd/job.json", R"({"version": 1, "job": "old"})");
  Write(".quantd/model-00001-of-00003.safetensors.json", R"({"version": 1})");
  Write("model-00001-of-00003.safetensors", "old");
  Write("model-00004-of-00004.safetensors", "old");
  for (int part = 0; part < 3; ++part) ASSERT_OK(Run(Quantize("a", Part(part))));
  EXPECT_EQ(Visible(), Expected("a"));
  EXPECT_FALSE(HasLeftovers());
}

TEST_P(StoreTest, AnUploadThatTheStoreHasDroppedIsSentAgain) {
  AtStage late(kPublish, [] { return true; });
  ASSERT_FALSE(Run(Quantize("a"), &late).ok());
  const auto [key, id] = store_->ListUploads(key_ + "/model").value().at(0);
  ASSERT_OK(store_->Abort(key, id));
  EXPECT_EQ(Run(Quantize("a")).value_or(Json())["written_files"], 1);
  EXPECT_EQ(Visible(), Expected("a"));
}

}  // namespace
}  // namespace quantd
