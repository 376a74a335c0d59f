#include "tools/generate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/registry.hpp"
#include "data/formats/example_encoder.hpp"
#include "data/image/image_corpus.hpp"
#include "data/stops.hpp"
#include "io/unicode.hpp"
#include "train/start.hpp"

namespace sheaf {
namespace {

/// The one document so far. Nothing in it is a target.
struct Text final : Corpus {
  Index documents() const override { return 1; }
  Index length(Index /*document*/) const override { return std::ssize(ids); }
  void read(Index /*document*/, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    std::ranges::copy(std::span(ids).subspan(offset, tokens.size()), tokens.begin());
    std::ranges::fill(targets, no_target);
  }

  std::vector<std::int32_t> ids;
};

/// The prompt, after the tokens that Qwen's chat templates write for its images.
std::string with_image_tokens(const GenerateOptions& options, const ModelSpec& model,
                              const Tokenizer& tokenizer) {
  if (options.images.empty()) return options.prompt;
  if (!model.vision) reject_input("--image does not apply: {}", model.why_no_vision);
  const VisionSpec& vision = *model.vision;
  const std::string mark = tokenizer.decode({&vision.image_token, 1});
  if (mark.empty())
    reject_input("the tokenizer lacks the image token {}; check data.tokenizer", vision.image_token);
  if (options.prompt.find(mark) != std::string::npos) return options.prompt;
  std::string text;
  for (std::size_t i = 0; i < options.images.size(); ++i)
    text += tokenizer.decode(std::array{vision.start_token, vision.image_token, vision.end_token});
  return text + options.prompt;
}

/// As training stores the images of a record with these ids.
std::string image_references(const GenerateOptions& options, const ModelSpec& model,
                             const std::vector<std::int32_t>& ids) {
  RecordImages images;
  for (const std::string& file : options.images) images.items.push_back({{file}});
  RecordBatch batch{.values = ids};
  batch.end_document(false);
  const std::filesystem::path origin = "the prompt";
  attach_images(images, model, {&origin}, 0, batch);
  return batch.images;
}

/// One document on one rank, whatever layout trained the model.
void fit_to_one_text(Deck& deck, Index tokens) {
  deck.packing = {PackingPolicy::greedy, round_up(tokens, chunk_rows), 1, 1, false};
  deck.parallel = {};
  deck.graphs = {};
  deck.train.packs_per_step = 1;
  deck.train.packs_per_pass = 1;
}

}  // namespace

std::int32_t choose_token(std::span<const float> logits, const GenerateOptions& options, double uniform) {
  if (!std::isfinite(std::reduce(logits.begin(), logits.end(), 0.0)))
    fail("the logits are not finite; check the model's weights");
  const auto likeliest = std::ranges::max_element(logits);
  if (options.temperature == 0) return static_cast<std::int32_t>(likeliest - logits.begin());
  std::vector<std::int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (options.top_p < 1)
    std::ranges::stable_sort(tokens, std::greater(), [&](std::int32_t token) { return logits[token]; });
  std::vector<double> sums;
  for (double sum = 0; const std::int32_t token : tokens)
    sums.push_back(sum += std::exp((double{logits[token]} - *likeliest) / options.temperature));
  // Nucleus sampling: Holtzman et al., arXiv:1904.09751.
  const auto last = std::ranges::lower_bound(sums, options.top_p * sums.back());
  return tokens[std::upper_bound(sums.begin(), last, uniform * *last) - sums.begin()];
}

std::string generate_text(World& world, const Device& device, Deck deck, const GenerateOptions& options,
                          std::optional<Index> step, const Log& log) {
  if (world.size() > 1) reject_input("sheaf generate runs on one rank");
  if (find_invalid_utf8(options.prompt) != std::string_view::npos) reject_input("the prompt is not UTF-8");
  if (std::isnan(options.temperature + options.top_p)) reject_input("--temperature and --top-p take numbers");
  if (options.top_p < 1 && options.temperature == 0)
    reject_input("--top-p has no effect while the likeliest token is taken; give --temperature too");
  const std::unique_ptr<Tokenizer> tokenizer = load_tokenizer(deck.data.tokenizer, deck.data.special_tokens);
  const Frame frame = tokenizer->document_frame(deck.model.end_token);
  const std::string prompt = with_image_tokens(options, deck.model, *tokenizer);
  Shard document{std::make_unique<Text>()};
  Text& text = static_cast<Text&>(*document.corpus);
  if (!options.chat) text.ids = frame.before;
  tokenizer->encoder()->encode(options.chat ? chat::render_question(deck.data, prompt) : prompt, text.ids);
  if (!options.chat) frame.drop_second_begin(text.ids, 0);
  const Stops stops =
      find_stops(deck.data, *tokenizer, deck.values, deck.model_folder, deck.model.vocabulary);
  if (text.ids.empty()) reject_input("the prompt holds no token");
  if (const Index largest = std::ranges::max(text.ids); largest >= deck.model.vocabulary) {
    reject_input("the prompt holds token {}, and the model's vocabulary has {}; check data.tokenizer",
                 largest, deck.model.vocabulary);
  }
  const std::string references =
      options.images.empty() ? "" : image_references(options, deck.model, text.ids);
  document.image_references = references;
  // The images have the size that they have in training, but need not fit into its packs.
  deck.packing.token_budget = std::numeric_limits<Index>::max();
  expand_images(document, deck);
  const Corpus& corpus = *document.corpus;
  const Index prompt_tokens = corpus.length(0);

  fit_to_one_text(deck, prompt_tokens + options.max_tokens);
  const Mesh mesh(world, device, deck.parallel, deck.model.layout_needs());
  const std::unique_ptr<Backend> backend = make_backend(deck.backend, device);
  const std::unique_ptr<Engine> engine =
      start_engine(deck, plan_rank(deck, DeckUse::generate, *backend, mesh, corpus.largest_image()),
                   choose_weights(world, deck, nullptr, step, log).checkpoint, log);
  const Random random(options.seed);
  std::string written;
  for (Index length = prompt_tokens; length < prompt_tokens + options.max_tokens; ++length) {
    const Pack pack{{{0, 0, length}}};
    engine->submit_forward(make_batch(corpus, engine->batch_layout(), {&pack, 1}));
    engine->collect();
    const std::int32_t token = choose_token(engine->logits(length - 1), options, random.uniform(length));
    if (std::ranges::count(stops.tokens, token) > 0) break;
    text.ids.push_back(token);
    written += tokenizer->decode({&token, 1});
    const bool starts_answer = options.chat && length == prompt_tokens;
    if (starts_answer && tokenizer->is_sentence_piece() && written.starts_with(' ')) written.erase(0, 1);
    if (const std::size_t end = written.find(stops.text); !stops.text.empty() && end != std::string::npos)
      return written.substr(0, end);
  }
  return written;
}

}  // namespace sheaf
