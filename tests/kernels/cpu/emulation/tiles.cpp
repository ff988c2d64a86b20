// Emulates AMX on a processor without it, so that the tests run the very code that is shipped.
//
// There a tile instruction raises SIGILL. The handler decodes it, and does what the pseudo-code in
// Intel's manual does. What would fault on real tiles is recorded, for the test to report.
#include <signal.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxBytes = 64;

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
};

union Row {
  uint8_t bytes[64];
  uint16_t halves[32];
  int32_t ints[16];
  float floats[16];
};

thread_local Config config;
thread_local Row tiles[kTiles][kMaxRows];

struct sigaction previous;
std::atomic<const char*> fault;
std::atomic<long> products[2];  // of bfloat16, and of int8
std::atomic<int> broken{-1};    // which of those gives wrong sums
const uint8_t *forbidden_begin, *forbidden_end;

bool require(bool condition, const char* message) {
  const char* none = nullptr;
  if (!condition) fault.compare_exchange_strong(none, message);
  return condition;
}

bool is_usable(int tile) {
  return require(config.palette == 1, "the tiles are not configured") &&
         require(tile < kTiles && config.rows[tile] > 0, "a tile is not configured") &&
         require(config.bytes[tile] % 4 == 0, "a tile's rows are not whole words");
}

void configure(const Config& wanted) {
  config = {};
  memset(tiles, 0, sizeof tiles);
  if (wanted.palette == 0) return;
  bool valid = wanted.palette == 1 && wanted.start_row == 0;
  for (uint8_t byte : wanted.reserved) valid &= byte == 0;
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = wanted.rows[tile], bytes = wanted.bytes[tile];
    valid &= rows <= (tile < kTiles ? kMaxRows : 0) && bytes <= kMaxBytes && !rows == !bytes;
  }
  if (require(valid, "the configuration is not valid")) config = wanted;
}

void move_rows(int tile, uint8_t* memory, ptrdiff_t stride, bool stores) {
  if (!is_usable(tile)) return;
  const int bytes = config.bytes[tile];
  if (!stores) memset(tiles[tile], 0, sizeof tiles[tile]);
  for (int row = 0; row < config.rows[tile]; ++row, memory += stride) {
    require(memory + bytes <= forbidden_begin || memory >= forbidden_end,
            "a tile reaches into forbidden memory");
    stores ? memcpy(memory, &tiles[tile][row], bytes) : memcpy(&tiles[tile][row], memory, bytes);
  }
}

float widened(uint16_t bfloat16) {
  Row row;
  row.ints[0] = int32_t(uint32_t(bfloat16) << 16);
  return row.floats[0];
}

// The even and the odd products are summed apart, and only then added to the old sum.
void add_bfloat16(Row& sums, const Row& left, const Row* right, int depth, int columns) {
  float parts[32] = {};
  for (int k = 0; k < depth; ++k)
    for (int i = 0; i < 2 * columns; ++i)
      parts[i] = fmaf(widened(left.halves[2 * k + i % 2]), widened(right[k].halves[i]), parts[i]);
  for (int n = 0; n < columns; ++n) sums.floats[n] += parts[2 * n] + parts[2 * n + 1];
}

void add_int8(Row& sums, const Row& left, const Row* right, int depth, int columns, int signs) {
  auto value = [](uint8_t byte, bool is_signed) { return is_signed ? int(int8_t(byte)) : byte; };
  for (int k = 0; k < depth; ++k)
    for (int i = 0; i < 4 * columns; ++i)
      sums.ints[i / 4] +=
          value(left.bytes[4 * k + i % 4], signs & 2) * value(right[k].bytes[i], signs & 1);
}

void multiply(int sums, int left, int right, bool is_int8, int signs) {
  if (!is_usable(sums) || !is_usable(left) || !is_usable(right) ||
      !require(sums != left && sums != right && left != right, "a product names a tile twice") ||
      !require(config.rows[sums] == config.rows[left] && config.bytes[sums] == config.bytes[right] &&
                   config.bytes[left] == 4 * config.rows[right],
               "the shapes of a product's tiles do not agree"))
    return;
  ++products[is_int8];
  _mm_setcsr(0x9fc0);  // subnormals are zeros; the return from the handler undoes this
  const int depth = config.rows[right], columns = config.bytes[sums] / 4;
  for (int m = 0; m < config.rows[sums]; ++m) {
    if (is_int8) add_int8(tiles[sums][m], tiles[left][m], tiles[right], depth, columns, signs);
    else add_bfloat16(tiles[sums][m], tiles[left][m], tiles[right], depth, columns);
  }
  if (broken == is_int8) tiles[sums][config.rows[sums] - 1].ints[columns - 1] ^= 1 << 12;
}

// The fields of an instruction that has a three-byte VEX prefix.
struct Instruction {
  enum Prefix { none, x66, xF3, xF2 };
  int opcode, prefix, reg, rm, vvvv, length = 5;
  bool has_memory;
  greg_t base = 0, index = 0;  // with the displacement, and with the scale

  Instruction(const uint8_t* code, const greg_t* registers) {
    constexpr int kSlots[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
    auto high_bit = [&](int place) { return code[1] >> place & 1 ? 0 : 8; };
    const int mode = code[4] >> 6;
    opcode = code[3], prefix = code[2] & 3, vvvv = ~code[2] >> 3 & 15;
    reg = (code[4] >> 3 & 7) | high_bit(7), rm = (code[4] & 7) | high_bit(5);
    if (!(has_memory = mode != 3)) return;
    int base_number = rm;
    if (rm % 8 == 4) {
      const uint8_t sib = code[length++];
      const int index_number = (sib >> 3 & 7) | high_bit(6);
      if (index_number != 4) index = registers[kSlots[index_number]] * (1 << (sib >> 6));
      base_number = (sib & 7) | high_bit(5);
    }
    const bool has_base = mode != 0 || base_number % 8 != 5;
    int32_t displacement = mode == 1 ? int8_t(code[length++]) : 0;
    if (mode == 2 || !has_base) memcpy(&displacement, code + length, 4), length += 4;
    base = has_base ? registers[kSlots[base_number]] : rm % 8 == 5 ? greg_t(code + length) : 0;
    base += displacement;
  }
};

bool execute(const Instruction& op) {
  if (op.opcode == 0x49 && op.prefix == op.none) {  // ldtilecfg, or tilerelease
    configure(op.has_memory ? *reinterpret_cast<Config*>(op.base + op.index) : Config{});
  } else if (op.opcode == 0x49 && op.prefix == op.xF2) {  // tilezero
    if (is_usable(op.reg)) memset(tiles[op.reg], 0, sizeof tiles[op.reg]);
  } else if (op.opcode == 0x4b && op.prefix != op.none) {  // tileloadd, tileloaddt1, tilestored
    move_rows(op.reg, reinterpret_cast<uint8_t*>(op.base), op.index, op.prefix == op.xF3);
  } else if (op.opcode == 0x5c && op.prefix == op.xF3) {  // tdpbf16ps
    multiply(op.reg, op.rm, op.vvvv, false, 0);
  } else if (op.opcode == 0x5e) {  // tdpbuud, tdpbusd, tdpbsud, tdpbssd
    multiply(op.reg, op.rm, op.vvvv, true, op.prefix);
  } else {
    return false;
  }
  return true;
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  if (code[0] == 0xc4 && (code[1] & 31) == 2 && (code[2] & 0x84) == 0) {
    const Instruction instruction(code, registers);
    if (execute(instruction)) return void(registers[REG_RIP] += instruction.length);
  }
  sigaction(SIGILL, &previous, nullptr);  // the instruction runs again, and ends the process
}

}  // namespace

extern "C" {

void start_emulating() {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &previous);
}

void stop_emulating() { sigaction(SIGILL, &previous, nullptr); }

// The first misuse since the last call, or null.
const char* take_fault() { return fault.exchange(nullptr); }

long take_product_count(bool of_int8) { return products[of_int8].exchange(0); }

// 0 for bfloat16, 1 for int8, and -1 for neither.
void break_products(int kind) { broken = kind; }

void forbid(const uint8_t* begin, size_t size) {
  forbidden_begin = begin, forbidden_end = begin + size;
}

// These two are about the calling thread's tiles.
bool is_configured() { return config.palette != 0; }

void configure_as_another_library() {
  configure({1, 0, {}, {4, 8, 12}, {1, 2, 3}});
  memset(tiles, 0xff, sizeof tiles);
}
}
