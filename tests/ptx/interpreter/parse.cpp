// From tokens to kernels. What cannot be understood faults only if it is run.
#include <algorithm>
#include <cstdarg>
#include <cstring>

#include "buffers.h"
#include "tokens.h"

namespace ptx {
namespace {

u64 round_up(u64 x, u64 step) { return (x + step - 1) / step * step; }

class KernelParser {
 public:
  KernelParser(const Module& module, size_t start) : module_(module), in_(module.tokens, start) {
    constant(0), constant(~0ull);  // kZero and kOnes
  }

  Kernel parse() {
    heading();
    while (!scopes_.empty()) statement();
    for (const Jump& jump : jumps_) resolve(kernel_.code[jump.from], jump.label, jump.scopes);
    for (Instruction& i : kernel_.code) {
      try {
        if (!i.step) bind(i);
      } catch (const std::exception& error) {
        refuse(i, error);
      }
    }
    return std::move(kernel_);
  }

 private:
  struct Jump {
    size_t from;
    std::string_view label;
    std::vector<int> scopes;
  };

  void heading() {
    kernel_.name = in_.next();
    while (!in_.accept("{")) {
      const std::string_view word = in_.next();
      if (word == ".param") {
        const Variable v = in_.variable();
        const u64 start = round_up(kernel_.parameter_bytes, v.align);
        kernel_.parameters.push_back({start, v.bytes});
        kernel_.parameter_bytes = start + v.bytes;
        symbols_[v.name] = kParamWindow + start;
      } else if (word == ".reqntid" || word == ".maxntid") {
        u32 threads = number(in_.next());
        while (in_.accept(",")) threads *= number(in_.next());
        (word == ".reqntid" ? kernel_.required_threads : kernel_.most_threads) = threads;
      }
    }
  }

  void statement() {
    if (in_.accept("{")) {
      scopes_.push_back(++opened_);
    } else if (in_.accept("}")) {
      scopes_.pop_back();
    } else if (in_.accept(".loc")) {
      source_ = {int(number(in_.next())), int(number(in_.next()))};
      while (in_.on_same_line()) {
        if (in_.next() != "inlined_at") continue;
        source_[2] = number(in_.next()), source_[3] = number(in_.next());
      }
    } else if (in_.accept(".reg")) {
      const bool predicate = in_.next() == ".pred";
      while (!in_.accept(";")) {
        if (in_.accept("<"))
          in_.skip_past(">");
        else if (!in_.accept(","))
          declared_[in_.next()] = predicate;
      }
    } else if (in_.accept(".shared")) {
      place_shared(in_.variable());
    } else if (in_.accept(".local") || in_.accept(".param")) {
      const Variable v = in_.variable();
      const u64 start = round_up(kernel_.local_bytes, v.align);
      kernel_.local_bytes = start + v.bytes;
      symbols_[v.name] = kLocalWindow + start;
    } else if (in_.peek() == ";" || in_.peek().starts_with('.')) {
      in_.skip_past(";");
    } else if (in_.peek(1) == ":") {
      label();
    } else {
      instruction();
    }
  }

  void label() {
    const std::string_view name = in_.next();
    in_.next();
    labels_[{name, scopes_.back()}] = kernel_.code.size();
    if (!in_.accept(".branchtargets")) return;
    do tables_[name].push_back(in_.next());
    while (in_.accept(","));
  }

  void instruction() {
    Instruction& i = kernel_.code.emplace_back();
    i.source = source_, i.line = module_.tokens[in_.at].line;
    const size_t start = in_.at;
    try {
      if (in_.accept("@")) i.guard = operand();
      split_name(i, in_.next());
      while (in_.peek() != ";") {
        if (i.opcode == "bra" || (i.opcode == "brx" && !i.operands.empty())) {
          jumps_.push_back({kernel_.code.size() - 1, in_.next(), scopes_});
        } else {
          i.operands.push_back(operand());
        }
        in_.accept(",");
      }
    } catch (const std::exception& error) {
      refuse(i, error);
    }
    in_.at = start;
    const char* first = in_.peek().data();
    in_.skip_past(";");
    i.text.assign(first, in_.peek(-1).data());
  }

  static void split_name(Instruction& i, std::string_view name) {
    i.opcode = name.substr(0, name.find('.'));
    while (name.find('.') != name.npos) {
      name.remove_prefix(name.find('.') + 1);
      const std::string_view word = name.substr(0, name.find_first_of(".:"));
      if (const auto type = type_named(word)) {
        i.types.push_back(*type);
      } else {
        i.modifiers.emplace_back(word);
      }
    }
  }

  Operand operand() {
    Operand o;
    if (in_.accept("{") || in_.accept("(")) {
      o.list = true;
      for (; !in_.accept("}") && !in_.accept(")"); in_.accept(",")) o.registers.push_back(value());
    } else if (in_.accept("[")) {
      o.registers = {value()};
      if (in_.accept("+")) o.offset = in_.signed_number();
      if (in_.accept(",")) {  // a tensor map's coordinates
        for (const int coordinate : operand().registers) o.registers.push_back(coordinate);
      }
      if (!in_.accept("]")) fail("this form of address");
    } else {
      o.negated = in_.accept("!");
      o.predicate = declaration(in_.peek()).value_or(false);
      do o.registers.push_back(value());
      while (in_.accept("|"));
    }
    return o;
  }

  std::optional<bool> declaration(std::string_view name) const {
    for (const auto key : {name, name.substr(0, name.find_last_not_of("0123456789") + 1)}) {
      if (const auto found = declared_.find(key); found != declared_.end()) return found->second;
    }
    return {};
  }

  int value() {
    if (in_.peek() == "-" || std::isdigit(in_.peek()[0])) return constant(in_.signed_number());
    const std::string name(in_.next());
    if (name == "_" || declaration(name)) return slot(named_, name);
    if (name.starts_with('%')) return slot(kernel_.specials, name);
    if (name == "WARP_SZ") return constant(kLanes);
    const u64 address = address_of(name);
    return constant(address + (in_.accept("+") ? in_.signed_number() : 0));
  }

  u64 address_of(const std::string& name) {
    if (!symbols_.count(name) && module_.shared.count(name)) place_shared(module_.shared.at(name));
    if (symbols_.count(name)) return symbols_[name];
    if (name == "__assertfail") return 0;
    if (!module_.globals.count(name)) fail("the name %s", name.c_str());
    return module_.globals.at(name);
  }

  // Gaps lie between the variables, and behind one, dynamic memory is aligned only as declared.
  void place_shared(const Variable& v) {
    auto& placed = kernel_.static_shared;
    if (v.bytes == 0) {
      if (!placed.empty()) kernel_.dynamic_start = kSharedStart + v.align;
      symbols_[v.name] = kernel_.dynamic_start;
      return;
    }
    const u64 end = (placed.empty() ? kSharedEnd : placed.back().start) - 256;
    placed.push_back({(end - v.bytes) / v.align * v.align, v.bytes});
    symbols_[v.name] = placed.back().start;
  }

  template <class Key>
  int slot(std::map<Key, int>& table, const Key& key) {
    const auto [entry, added] = table.emplace(key, kernel_.registers);
    kernel_.registers += added;
    return entry->second;
  }

  int constant(u64 value) { return slot(kernel_.constants, value); }

  void resolve(Instruction& i, std::string_view label, const std::vector<int>& scopes) {
    if (tables_.count(label)) {
      for (const std::string_view entry : tables_[label]) resolve(i, entry, scopes);
      return;
    }
    const auto has = [&](int scope) { return labels_.count({label, scope}); };
    const auto scope = std::find_if(scopes.rbegin(), scopes.rend(), has);
    if (scope == scopes.rend()) fail("unsupported: no label %s", std::string(label).c_str());
    i.targets.push_back(labels_[{label, *scope}]);
  }

  static void bind(Instruction& i) {
    if (!opcodes().count(i.opcode)) fail("the opcode %s", i.opcode.c_str());
    i.step = opcodes()[i.opcode](i);
    if (!i.modifiers.empty()) fail("the modifier .%s", i.modifiers[0].c_str());
  }

  static void refuse(Instruction& i, const std::exception& error) {
    i.step = [why = std::string(error.what())](Warp&) { fail("unsupported: %s", why.c_str()); };
  }

  const Module& module_;
  Reader in_;
  Kernel kernel_;
  std::vector<int> scopes_{0};
  int opened_ = 0;
  std::array<int, 4> source_{};
  std::map<std::string_view, bool> declared_;  // registers, or their stem; true for predicates
  std::map<std::string, int> named_;
  std::map<std::string, u64> symbols_;
  std::map<std::pair<std::string_view, int>, u32> labels_;
  std::map<std::string_view, std::vector<std::string_view>> tables_;
  std::vector<Jump> jumps_;
};

}  // namespace

Module::Module(std::string ptx) : text(std::move(ptx)), tokens(tokenize(text)) {
  for (Reader in(tokens, 0); !in.done();) {
    if (in.peek() == "{") {
      in.skip_braces();
    } else if (in.accept(".target")) {
      target = in.next();
    } else if (in.accept(".entry")) {
      entries[std::string(in.peek())] = in.at;
    } else if (in.accept("(")) {
      in.skip_past(")");
    } else if (in.accept(".file")) {
      const int index = number(in.next());
      const std::string_view path = in.next().substr(1);
      files[index] = path.substr(0, path.size() - 1).substr(path.rfind('/') + 1);
    } else if (in.accept(".shared")) {
      const Variable v = in.variable();
      shared[v.name] = v;
    } else if (in.accept(".global") || in.accept(".const")) {
      Variable v = in.variable();
      v.initial.resize(std::max<u64>(v.bytes, v.initial.size()));
      void* memory = allocate(v.initial.size(), false);
      globals[v.name] = u64(std::memcpy(memory, v.initial.data(), v.initial.size()));
    } else {
      in.next();
    }
  }
}

Kernel Module::parse(const std::string& entry) const {
  return KernelParser(*this, entries.at(entry)).parse();
}

std::string Module::place(const Instruction& i) const {
  std::string found = "`" + i.text.substr(0, 72) + "`";
  for (const int at : {0, 2}) {
    if (!files.count(i.source[at])) break;
    found += (at ? " from " : " at ") + files.at(i.source[at]);
    found += ":" + std::to_string(i.source[at + 1]);
  }
  return found;
}

bool Instruction::take(std::string_view modifier) {
  const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

void Instruction::ignore(std::initializer_list<std::string_view> hints) {
  for (const std::string_view hint : hints) {
    while (take(hint)) continue;
  }
}

int Instruction::reg(size_t operand) const {
  if (operand >= operands.size()) return kZero;
  const Operand& o = operands[operand];
  if (o.registers.size() != 1 || o.negated) fail("the form of operand %zu", operand);
  return o.registers[0];
}

std::map<std::string, Decoder>& opcodes() {
  static std::map<std::string, Decoder> table;
  return table;
}

void fail(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  throw Fault(text);
}

}  // namespace ptx
