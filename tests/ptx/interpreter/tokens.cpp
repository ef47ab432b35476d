#include "tokens.h"

#include <cctype>

namespace ptx {

std::vector<Token> tokenize(std::string_view text) {
  const auto in_word = [](char c) {
    return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  };
  std::vector<Token> tokens;
  int line = 1;
  for (size_t at = 0, end; at < text.size(); at = end) {
    end = at + 1;
    line += text[at] == '\n';
    if (std::isspace(text[at])) continue;
    if (text.substr(at, 2) == "//") {
      end = text.find('\n', at);
      continue;
    }
    if (text[at] == '"') end = text.find('"', end) + 1;
    while (in_word(text[at]) && end < text.size()) {
      const size_t step = text.substr(end, 2) == "::" ? 2 : in_word(text[end]);
      if (!step) break;
      end += step;
    }
    tokens.push_back({text.substr(at, end - at), line});
  }
  return tokens;
}

std::optional<Type> type_named(std::string_view name) {
  static const std::map<std::string_view, Type::Kind> kinds = {
      {"b", Type::kUnsigned}, {"u", Type::kUnsigned}, {"s", Type::kSigned},
      {"f", Type::kFloat},    {"bf", Type::kBFloat},  {"tf", Type::kTf32}};
  if (name == "pred") return Type{Type::kUnsigned, 1};
  const size_t digits = name.find_first_of("123456789");
  const auto kind = kinds.find(name.substr(0, digits));
  if (digits == name.npos || kind == kinds.end()) return {};
  const int bits = std::stoi(std::string(name.substr(digits)));
  if (bits > 64) return {};
  return Type{kind->second, bits, name.ends_with("x2") ? 2 : 1};
}

u64 number(std::string_view text) {
  if (text.find('.') != text.npos) fail("unsupported: a decimal fraction");
  const bool real = text.size() > 2 && text[0] == '0' && std::string_view("fFdD").find(text[1]) < 4;
  return std::stoull(std::string(text.substr(real ? 2 : 0)), nullptr, real ? 16 : 0);
}

u64 Reader::signed_number() { return accept("-") ? -number(next()) : number(next()); }

void Reader::skip_past(std::string_view text) {
  while (next() != text) continue;
}

void Reader::skip_braces() {
  int depth = 0;
  do {
    depth += (peek() == "{") - (peek() == "}");
    next();
  } while (depth);
}

Variable Reader::variable() {
  Variable v;
  u64 element = 1;
  while (peek().starts_with('.')) {
    const std::string_view word = next();
    if (word == ".align") v.align = number(next());
    if (word == ".v2" || word == ".v4") element *= word[2] - '0';
    if (const auto type = type_named(word.substr(1))) element *= type->bytes();
  }
  v.name = next();
  v.align = std::max(v.align, element);
  v.bytes = element;
  for (; accept("["); skip_past("]")) v.bytes *= peek() == "]" ? 0 : number(peek());
  if (accept("=")) {
    while (peek() != ";") {
      if (accept("{") || accept("}") || accept(",")) continue;
      const u64 value = signed_number();
      for (u64 byte = 0; byte < element; ++byte) v.initial.push_back(char(value >> 8 * byte));
    }
  }
  return v;
}

}  // namespace ptx
