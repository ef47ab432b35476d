// PTX's text as tokens, and the small phrases that they form.
#pragma once

#include <optional>

#include "program.h"

namespace ptx {

std::vector<Token> tokenize(std::string_view text);
std::optional<Type> type_named(std::string_view name);
u64 number(std::string_view text);  // an integer, or a float's bits as in 0f3F800000

class Reader {
 public:
  Reader(const std::vector<Token>& tokens, size_t at) : at(at), tokens_(tokens) {}

  bool done() const { return at >= tokens_.size(); }
  std::string_view peek(int ahead = 0) const { return tokens_.at(at + ahead).text; }
  std::string_view next() { return tokens_.at(at++).text; }
  bool accept(std::string_view text) { return !done() && peek() == text && ++at; }
  bool on_same_line() const { return !done() && tokens_[at].line == tokens_[at - 1].line; }

  u64 signed_number();
  void skip_past(std::string_view text);
  void skip_braces();   // from a "{" to its "}"
  Variable variable();  // what follows .shared, .param and their like

  size_t at;

 private:
  const std::vector<Token>& tokens_;
};

}  // namespace ptx
