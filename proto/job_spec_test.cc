#include "proto/job_spec.h"

#include "proto/testing.h"

namespace quantd {
namespace {

using google::protobuf::FieldDescriptor;

TEST(SpecTest, ACommandHasEveryFieldThatIsGivenAsAShellTakesIt) {
  EXPECT_EQ(
      CommandOf(SpecFrom<v1::QuantizeSpec>(
          R"pb(source: "-a b"
               destination: "it's"
               recipe: "nvfp4-mixed"
               settings: [ "a=keep", "b=int4" ]
               min_sqnr: -0.1234567
               loaders: "vllm"
               tp: 2
               overwrite: true
               dry_run: false)pb")),
      R"(quantctl quantize './-a b' 'it'\''s' --recipe nvfp4-mixed --set a=keep --set b=int4 )"
      "--min-sqnr=-0.1234567 --for vllm --tp 2 --overwrite");
  EXPECT_EQ(CommandOf(SpecFrom<v1::VerifySpec>("checkpoint: 'out'")), "quantctl verify out");
}

TEST(SpecTest, NoStringOfAnyCommandMayBeEmpty) {
  int tried = 0;
  for (const char* text :
       {"quantize { source: 'a' destination: 'b' }", "dequantize { source: 'a' destination: 'b' }",
        "verify { checkpoint: 'a' }", "calibrate { source: 'a' statistics: 'b' }",
        "evaluate { checkpoint: 'a' against: 'b' }",
        "cast { source: 'a' destination: 'b' format: 'c' }"}) {
    const auto sound = SpecFrom<v1::JobSpec>(text);
    ASSERT_OK(CheckSpec(sound));
    const FieldDescriptor* which =
        v1::JobSpec::descriptor()->FindFieldByNumber(sound.command_case());
    for (int i = 0; i < which->message_type()->field_count(); ++i) {
      const FieldDescriptor* field = which->message_type()->field(i);
      if (field->cpp_type() != FieldDescriptor::CPPTYPE_STRING) continue;
      v1::JobSpec spec = sound;
      google::protobuf::Message* command =
          v1::JobSpec::GetReflection()->MutableMessage(&spec, which);
      field->is_repeated() ? command->GetReflection()->AddString(command, field, " ")
                           : command->GetReflection()->SetString(command, field, std::string());
      EXPECT_THAT(CheckSpec(spec), IsRefused(FlagOf(*field) + " has an empty value"))
          << field->full_name();
      ++tried;
    }
  }
  EXPECT_GE(tried, 35);
}

TEST(SpecTest, OddNumbersAndFlagsThatClashAreNamed) {
  for (const auto& [fields, words] : std::map<std::string, std::string>{
           {"min_sqnr: nan", "--min-sqnr must be a number"},
           {"tp: 0", "--tp must be from 1"},
           {"calibrate: true tokens: 0", "--tokens must be from 2"},
           {"tokens: 64", "need --calibrate"},
           {"calibrate: true column: 'body'", "need --text"},
           {"calibrate: true statistics: 's'", "excludes --statistics"},
           {"calibrate: true shard: '0/2'", "excludes --shard"},
           {"min_sqnr: 0 dry_run: true", "excludes --dry-run"}}) {
    EXPECT_THAT(CheckSpec(SpecFrom<v1::JobSpec>("quantize { source: 'a' destination: 'b' " +
                                                fields + " }")),
                IsRefused(words));
  }
  EXPECT_THAT(CheckSpec({}), IsRefused("no command"));
}

TEST(SpecTest, Sizes) {
  for (const auto& [text, bytes] : std::map<std::string, int64_t>{{"1000", 1000},
                                                                  {"200KB", 200'000},
                                                                  {"1 kib", 1024},
                                                                  {"1.5G", 1'500'000'000},
                                                                  {"2GiB", int64_t{2} << 30}})
    EXPECT_EQ(ParseSize("--size", text).value_or(0), bytes) << text;
  for (const char* text : {"0", "-1", "MB", "5 parsecs", "1e3", "99999999PB"})
    EXPECT_THAT(ParseSize("--size", text), IsRefused("--size takes a size")) << text;
}

}  // namespace
}  // namespace quantd
