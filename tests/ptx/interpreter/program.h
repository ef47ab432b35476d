// Parsed PTX, and how an opcode is defined.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "numbers.h"

namespace ptx {

// Ends a launch. Its text starts with its kind: "bounds", "race", "unset" and so on.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// A generic address is a host pointer, or an offset into one of these windows.
constexpr u64 kSharedWindow = 1ull << 56, kLocalWindow = 2ull << 56, kParamWindow = 3ull << 56;
// Dynamic shared memory grows up from the start, and static variables down from the end.
constexpr u32 kSharedStart = 1024, kSharedEnd = 1 << 18;

struct Range {
  u64 start, bytes;
  bool holds(u64 address, u64 size) const {
    return address >= start && address + size <= start + bytes;
  }
};

// Constants, symbols' addresses and special registers are registers too, set when a block starts.
struct Operand {
  std::vector<int> registers;  // several for {a, b} and a|b
  i64 offset = 0;              // of [a + offset]
  bool negated = false;
  bool list = false, predicate = false;
};

struct Warp;
using Step = std::function<void(Warp&)>;

struct Instruction {
  std::string text, opcode;
  std::vector<std::string> modifiers;  // those not yet taken, without any "::" qualifier
  std::vector<Type> types;
  std::vector<Operand> operands;
  std::vector<u32> targets;  // of a branch
  Operand guard;
  int line = 0;                 // of the PTX
  std::array<int, 4> source{};  // file and line, and those of the call that it was inlined at
  int members = -1;             // the register that names the lanes which must come here together
  Step step;

  // Whether it has this modifier. One that nobody takes makes the instruction unsupported.
  bool take(std::string_view modifier);
  void ignore(std::initializer_list<std::string_view> hints);
  int reg(size_t operand) const;  // kZero past the last operand
};

constexpr int kZero = 0, kOnes = 1;  // registers that every kernel has

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Range> parameters, static_shared;
  std::map<u64, int> constants;
  std::map<std::string, int> specials;
  int registers = 0;
  u64 local_bytes = 0, parameter_bytes = 0;
  u32 dynamic_start = kSharedStart, required_threads = 0, most_threads = 1024;
};

struct Variable {
  std::string name;
  u64 align = 1, bytes = 0;
  std::vector<char> initial;
};

struct Token {
  std::string_view text;
  int line;
};

struct Module {
  explicit Module(std::string ptx);
  Kernel parse(const std::string& entry) const;
  std::string place(const Instruction&) const;

  std::string text, target;
  std::vector<Token> tokens;
  std::map<std::string, size_t> entries;  // where each starts among the tokens
  std::map<std::string, u64> globals;
  std::map<std::string, Variable> shared;
  std::map<int, std::string> files;
};

// OPCODE(name) { ... } reads `i` once, when a kernel is loaded, and returns what to do each time.
using Decoder = Step (*)(Instruction& i);
std::map<std::string, Decoder>& opcodes();

#define OPCODE(name)                                                             \
  static Step decode_##name(Instruction& i);                                     \
  static const bool has_##name = opcodes().emplace(#name, decode_##name).second; \
  static Step decode_##name([[maybe_unused]] Instruction& i)

}  // namespace ptx
