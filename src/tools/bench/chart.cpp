#include "tools/bench/chart.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "report/text.hpp"

namespace sheaf {
namespace {

// The columns, in pixels.
constexpr double margin = 24;
constexpr double speed_left = 280;
constexpr double speed_width = 250;
constexpr double tokens_right = 604;
constexpr double flops_right = 678;
constexpr double parts_left = 706;
constexpr double parts_width = 350;
constexpr double width = parts_left + parts_width + margin;

constexpr double font_size = 12;
constexpr double line_height = 14;

constexpr const char* grey = R"(fill="#59636e")";
constexpr const char* bold = R"(font-weight="bold")";
constexpr const char* right_bold = R"(font-weight="bold" text-anchor="end")";

struct Shade {
  const char* part;
  const char* fill;
  const char* ink;  ///< of text on it
};

/// Okabe and Ito's colours, which stay apart for colour-blind readers. The last takes all other parts.
constexpr std::array<Shade, 9> shades{{{"dense products", "#0072b2", "#fff"},
                                       {"attention", "#e69f00", "#000"},
                                       {"delta mixer", "#009e73", "#fff"},
                                       {"experts", "#d55e00", "#fff"},
                                       {"head and loss", "#56b4e9", "#000"},
                                       {"vision encoder", "#f0e442", "#000"},
                                       {"exchanges", "#333333", "#fff"},
                                       {"optimizer", "#cc79a7", "#000"},
                                       {"other", "#c8ccd0", "#000"}}};

using Shares = std::array<double, shades.size()>;

Shares shares_of(const BenchRun& run) {
  Shares shares{};
  for (const PartTime& part : run.parts) {
    const auto* shade = std::ranges::find(shades.begin(), shades.end() - 1, part.name, &Shade::part);
    shares.at(shade - shades.begin()) += part.ms / run.parts_ms();
  }
  return shares;
}

const StepTime& fastest(const BenchRun& run) {
  return *std::ranges::min_element(run.steps, {}, &StepTime::ms);
}

/// The name ends in what tells layouts apart, so it takes more lines rather than lose a part.
std::vector<std::string> machine_lines(const Comparison::Entry& entry) {
  return wrapped(shortened(entry.record.name, 150), (speed_left - margin - 10) / font_size);
}

double row_height(const Comparison::Entry& entry) {
  return 38 + line_height * static_cast<double>(machine_lines(entry).size());
}

/// Three digits, as in 26.4k.
std::string brief(double value) {
  for (const char* unit : {"", "k", "M"}) {
    if (value < 999.5) return fmt::format("{:.3g}{}", value, unit);
    value /= 1000;
  }
  return fmt::format("{:.3g}G", value);
}

class Chart {
 public:
  void add_panel(const Comparison& comparison) {
    add_heading(comparison);
    double top_speed = 0;
    for (const Comparison::Entry& entry : comparison.entries)
      top_speed = std::max(top_speed, fastest(entry.run).tokens_per_s);
    for (const Comparison::Entry& entry : comparison.entries) add_row(entry, top_speed);
    y_ += 28;
  }

  std::string finish() {
    double x = width - margin;
    for (std::size_t i = shades.size(); i-- > 0;) {
      if (!is_used_.at(i)) continue;
      const std::string_view part = shades.at(i).part;
      x -= 34 + 6.2 * static_cast<double>(part.size());
      box(x + 14, y_ - 4, 12, 12, shades.at(i).fill);
      text(x + 31, y_ + 6, part);
    }
    return fmt::format(R"({0} width="{1}" height="{2}" viewBox="0 0 {1} {2}" font-size="{4}" fill="#1f2328" )"
                       R"(font-family="Helvetica, Arial, sans-serif">)"
                       "\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{3}</svg>\n",
                       chart_start, width, y_ + 8 + margin, body_, font_size);
  }

 private:
  void text(double x, double y, std::string_view content, std::string_view style = "") {
    body_ += fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" {}>{}</text>\n", x, y, style, xml_text(content));
  }

  void box(double x, double y, double across, double down, const char* fill) {
    body_ += fmt::format("<rect x=\"{:.1f}\" y=\"{:.1f}\" width=\"{:.1f}\" height=\"{:.1f}\" fill=\"{}\"/>\n",
                         x, y, across, down, fill);
  }

  void add_heading(const Comparison& comparison) {
    constexpr double across = width - 2 * margin;
    y_ -= 4;
    for (const std::string& line : wrapped(shortened(comparison.title, 150), across / 19))
      text(margin, y_ += 20, line, R"(font-size="17" font-weight="bold")");
    if (!comparison.distinction.empty()) {
      for (const std::string& line : wrapped(shortened(comparison.distinction, 300), across / font_size))
        text(margin, y_ += 18, line, grey);
    }
    if (!comparison.disagreements().empty())
      text(margin, y_ += 18, "These runs disagree in their results.", R"(fill="#cf222e" font-weight="bold")");
    y_ += 24;
    text(speed_left, y_, "Tokens per second, % of the fastest", bold);
    text(tokens_right, y_, "tokens/s", right_bold);
    text(flops_right, y_, "TFLOP/s", right_bold);
    text(parts_left, y_, "Parts of an eager step, % of its time", bold);
    y_ += 8;
  }

  void add_row(const Comparison::Entry& entry, double top_speed) {
    const BenchRun& run = entry.run;
    const StepTime& best = fastest(run);
    const double middle = y_ + row_height(entry) / 2;
    box(margin, y_, width - 2 * margin, 1, "#dfe3e7");
    double line_y = y_ + 17;
    text(margin, line_y, shortened(run.backend + ", " + run.precision, 30),
         R"(font-size="13" font-weight="bold")");
    for (const std::string& line : machine_lines(entry)) text(margin, line_y += line_height, line);
    text(margin, line_y + line_height, shortened(best.name, 42), R"(font-size="11" fill="#59636e")");

    add_speed(best.tokens_per_s / top_speed, middle);
    text(tokens_right, middle + 4, brief(best.tokens_per_s), right_bold);
    text(flops_right, middle + 4, brief(best.tflops), R"(text-anchor="end")");
    add_parts(shares_of(run), middle);
    y_ += row_height(entry);
  }

  /// The number tells apart bars that are too short to see.
  void add_speed(double share, double middle) {
    const double across = std::max(1.0, speed_width * share);
    box(speed_left, middle - 12, across, 24, "#59636e");
    const std::string label = fmt::format("{:.{}g}%", 100 * share, share > 0.99 ? 3 : 2);
    if (share > 0.5)
      return text(speed_left + across - 6, middle + 4, label, R"(fill="#fff" text-anchor="end")");
    text(speed_left + across + 6, middle + 4, label);
  }

  void add_parts(const Shares& shares, double middle) {
    double x = parts_left;
    for (std::size_t i = 0; i < shades.size(); ++i) {
      const double across = parts_width * shares.at(i);
      if (across == 0) continue;
      is_used_.at(i) = true;
      box(x, middle - 12, across, 24, shades.at(i).fill);
      if (across >= 17) {
        text(x + across / 2, middle + 4, fmt::format("{:.0f}", 100 * shares.at(i)),
             fmt::format(R"(font-size="11" text-anchor="middle" fill="{}")", shades.at(i).ink));
      }
      x += across;
    }
  }

  std::string body_;
  double y_ = margin;
  std::array<bool, shades.size()> is_used_{};
};

}  // namespace

std::string bench_chart(std::span<const Comparison> comparisons) {
  Chart chart;
  for (const Comparison& comparison : comparisons) chart.add_panel(comparison);
  return chart.finish();
}

}  // namespace sheaf
