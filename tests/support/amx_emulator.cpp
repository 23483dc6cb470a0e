// Runs code that was compiled for Granite Rapids on any CPU with AVX-512: a SIGILL handler carries out the AMX and
// fp16 instructions that the kernels compile to, and stops the process at any other.
#include <cpuid.h>
#include <immintrin.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

constexpr int kTiles = 8, kTileRows = 16, kVectorBytes = 64;

enum Prefix { kNone, k66, kF3, kF2 };
enum Map { k0F38 = 2, kMap5 = 5, kMap6 = 6 };
constexpr int code(int map, int prefix, int opcode) { return map << 16 | prefix << 8 | opcode; }

union Vector {
  uint8_t bytes[kVectorBytes];
  uint16_t halves[kVectorBytes / 2];
  float floats[kVectorBytes / 4];
};

struct TileConfig {
  uint8_t header[16];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
thread_local TileConfig config;
thread_local Vector tiles[kTiles][kTileRows];

// Where XSAVE puts each part of the registers.
enum Component { kYmmHigh = 2, kMasks = 5, kZmmHigh = 6, kUpperZmm = 7, kTileConfig = 17, kTileData = 18 };
constexpr int kXmmOffset = 160, kInUseOffset = 512, kVectorComponents = 0b11000110, kXsaveLeaf = 0xd;
unsigned offsets[kTileData + 1];  // 0 for what this CPU lacks

// The registers of the interrupted thread.
struct Registers {
  mcontext_t& context;

  greg_t& general(int index) const {
    constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return context.gregs[kOrder[index % 16]];
  }

  uint8_t* saved(int offset) const { return reinterpret_cast<uint8_t*>(context.fpregs) + offset; }
  uint64_t mask(int index) const { return index ? reinterpret_cast<uint64_t*>(saved(offsets[kMasks]))[index] : ~0ull; }

  template <class Copy>
  void each_part(int index, Vector& value, Copy copy) const {
    if (index >= 16) return copy(value.bytes, saved(offsets[kUpperZmm] + (index - 16) * 64), 64);
    copy(value.bytes, saved(kXmmOffset + index * 16), 16);
    copy(value.bytes + 16, saved(offsets[kYmmHigh] + index * 16), 16);
    copy(value.bytes + 32, saved(offsets[kZmmHigh] + index * 32), 32);
  }

  Vector read(int index) const {
    Vector value;
    each_part(index, value, [](uint8_t* mine, uint8_t* theirs, int size) { std::memcpy(mine, theirs, size); });
    return value;
  }

  void write(int index, Vector value) const {
    each_part(index, value, [](uint8_t* mine, uint8_t* theirs, int size) { std::memcpy(theirs, mine, size); });
    *saved(kInUseOffset) |= kVectorComponents;
  }
};

// A VEX or EVEX instruction with no immediate. The fields have the names of Intel's manual.
struct Instruction {
  const uint8_t *start, *end;
  int kind, reg, rm, vvvv, vector_bytes = 16, mask = 0;
  bool evex, in_memory, zeroing = false, broadcast = false;
  int64_t base = 0, index = 0, short_displacement = 0;

  explicit Instruction(const Registers& registers)
      : start(reinterpret_cast<const uint8_t*>(registers.context.gregs[REG_RIP])), evex(start[0] == 0x62) {
    const int inverted = ~start[1], extend_index = (inverted >> 6 & 1) << 3, extend_base = (inverted >> 5 & 1) << 3;
    end = start + (evex ? 4 : 3);
    kind = evex || start[0] == 0xc4 ? code(start[1] & 7, start[2] & 3, *end) : 0;
    const int modrm = end[1], mod = modrm >> 6;
    end += 2;
    reg = (modrm >> 3 & 7) | (inverted >> 7 & 1) << 3;
    rm = (modrm & 7) | extend_base;
    vvvv = ~start[2] >> 3 & 15;
    in_memory = mod != 3;
    if (evex) {
      reg |= inverted & 16;
      vvvv |= (~start[3] & 8) << 1;
      rm |= in_memory ? 0 : extend_index << 1;
      vector_bytes = 16 << (start[3] >> 5 & 3);
      mask = start[3] & 7;
      zeroing = start[3] & 0x80;
      broadcast = start[3] & 0x10;
    }
    if (!in_memory) return;
    const bool has_sib = (modrm & 7) == 4;
    const int sib = has_sib ? *end++ : modrm, index_register = (sib >> 3 & 7) | extend_index;
    if (has_sib && index_register != 4) index = registers.general(index_register) << (sib >> 6);
    const bool has_base = mod != 0 || (sib & 7) != 5;
    if (has_base) base = registers.general((sib & 7) | extend_base);
    if (mod == 1) short_displacement = int8_t(*end++);
    if (mod == 2 || !has_base) {
      int32_t displacement;
      std::memcpy(&displacement, end, sizeof displacement);
      end += sizeof displacement;
      base += displacement + (has_base || has_sib ? 0 : reinterpret_cast<int64_t>(end));
    }
  }

  // EVEX counts a short displacement in units of the operand.
  void* address(int operand_bytes) const {
    return reinterpret_cast<void*>(base + index + short_displacement * (evex ? operand_bytes : 1));
  }
  void* tile_row(int row) const { return reinterpret_cast<void*>(base + short_displacement + row * index); }
};

float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
float from_fp16(uint16_t bits) { return _cvtsh_ss(bits); }
uint16_t to_fp16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

template <float (*kWiden)(uint16_t)>
void multiply_tiles(const Instruction& it) {
  for (int row = 0; row < config.rows[it.reg]; ++row)
    for (int inner = 0; inner < config.row_bytes[it.rm] / 2; ++inner) {
      const float left = kWiden(tiles[it.rm][row].halves[inner]);
      for (int column = 0; column < config.row_bytes[it.reg] / 4; ++column)
        tiles[it.reg][row].floats[column] += left * kWiden(tiles[it.vvvv][inner / 2].halves[column * 2 + inner % 2]);
    }
}

bool run_on_tiles(const Instruction& it) {
  switch (it.kind) {
    case code(k0F38, kNone, 0x49):  // ldtilecfg, tilerelease
      config = {};
      if (it.in_memory) std::memcpy(&config, it.address(sizeof config), sizeof config);
      std::memset(tiles, 0, sizeof tiles);
      return true;
    case code(k0F38, kF2, 0x49):  // tilezero
      std::memset(tiles[it.reg], 0, sizeof tiles[0]);
      return true;
    case code(k0F38, kF2, 0x4b):  // tileloadd
      for (int row = 0; row < config.rows[it.reg]; ++row)
        std::memcpy(&tiles[it.reg][row], it.tile_row(row), config.row_bytes[it.reg]);
      return config.rows[it.reg];
    case code(k0F38, kF3, 0x4b):  // tilestored
      for (int row = 0; row < config.rows[it.reg]; ++row)
        std::memcpy(it.tile_row(row), &tiles[it.reg][row], config.row_bytes[it.reg]);
      return config.rows[it.reg];
    case code(k0F38, kF3, 0x5c):  // tdpbf16ps
      multiply_tiles<from_bf16>(it);
      break;
    case code(k0F38, kF2, 0x5c):  // tdpfp16ps
      multiply_tiles<from_fp16>(it);
      break;
    default:
      return false;
  }
  // The hardware too faults on shapes that do not fit each other.
  return config.rows[it.reg] == config.rows[it.rm] && config.row_bytes[it.reg] == config.row_bytes[it.vvvv] &&
         config.row_bytes[it.rm] == config.rows[it.vvvv] * 4;
}

// Sapphire Rapids has the tile registers, and lacks only the fp16 product.
bool run_on_real_tiles(const Registers& registers, const Instruction& it) {
  std::memcpy(&config, registers.saved(offsets[kTileConfig]), sizeof config);
  std::memcpy(tiles, registers.saved(offsets[kTileData]), sizeof tiles);
  if (it.kind != code(k0F38, kF2, 0x5c) || !run_on_tiles(it)) return false;
  std::memcpy(registers.saved(offsets[kTileData]), tiles, sizeof tiles);
  return true;
}

// One element goes into the low end of register vvvv; several go into a register of zeros.
template <class From, class To, class Convert>
void convert(const Registers& registers, const Instruction& it, int count, Convert apply) {
  Vector source = registers.read(it.rm), before = registers.read(it.reg), result{};
  if (count == 1) std::memcpy(&result, registers.read(it.vvvv).bytes, 16);
  const auto* from =
      static_cast<const From*>(it.in_memory ? it.address(sizeof(From) * (it.broadcast ? 1 : count)) : &source);
  for (int at = 0; at < count; ++at) {
    const To kept = it.zeroing ? To() : reinterpret_cast<To*>(&before)[at];
    reinterpret_cast<To*>(&result)[at] = registers.mask(it.mask) >> at & 1 ? apply(from[it.broadcast ? 0 : at]) : kept;
  }
  registers.write(it.reg, result);
}

bool run_on_halves(const Registers& registers, const Instruction& it) {
  const int count = (it.kind >> 8 & 3) == k66 ? it.vector_bytes / 4 : 1;
  auto* half = static_cast<uint16_t*>(it.address(sizeof(uint16_t)));
  Vector loaded{};
  switch (it.kind) {
    case code(kMap5, kNone, 0x1d):  // vcvtss2sh
    case code(kMap5, k66, 0x1d):    // vcvtps2phx
      convert<float, uint16_t>(registers, it, count, to_fp16);
      return true;
    case code(kMap6, kNone, 0x13):  // vcvtsh2ss
    case code(kMap6, k66, 0x13):    // vcvtph2psx
      convert<uint16_t, float>(registers, it, count, from_fp16);
      return true;
    case code(kMap5, kF3, 0x10):  // vmovsh, load
      if (!it.in_memory) {
        convert<uint16_t, uint16_t>(registers, it, 1, [](uint16_t bits) { return bits; });
        return true;
      }
      [[fallthrough]];
    case code(kMap5, k66, 0x6e):  // vmovw, load
      loaded.halves[0] = it.in_memory ? *half : uint16_t(registers.general(it.rm));
      registers.write(it.reg, loaded);
      return !it.mask;
    case code(kMap5, kF3, 0x11):  // vmovsh, store
      if (it.in_memory && registers.mask(it.mask) & 1) *half = registers.read(it.reg).halves[0];
      return it.in_memory;
    case code(kMap5, k66, 0x7e):  // vmovw, store
      if (it.in_memory) *half = registers.read(it.reg).halves[0];
      if (!it.in_memory) registers.general(it.rm) = registers.read(it.reg).halves[0];
      return true;
    default:
      return false;
  }
}

void emulate(int, siginfo_t*, void* context) {
  const Registers registers{static_cast<ucontext_t*>(context)->uc_mcontext};
  const Instruction it(registers);
  const bool done = it.evex              ? run_on_halves(registers, it)
                    : offsets[kTileData] ? run_on_real_tiles(registers, it)
                                         : run_on_tiles(it);
  if (!done) {
    std::fputs("the AMX emulator cannot run the instruction", stderr);
    for (const uint8_t* byte = it.start; byte < it.end; ++byte) std::fprintf(stderr, " %02x", *byte);
    std::abort();
  }
  registers.context.gregs[REG_RIP] = reinterpret_cast<greg_t>(it.end);
}

}  // namespace

extern "C" void install_amx_emulator() {
  unsigned unused;
  for (const int component : {kYmmHigh, kMasks, kZmmHigh, kUpperZmm, kTileConfig, kTileData})
    __cpuid_count(kXsaveLeaf, component, unused, offsets[component], unused, unused);
  struct sigaction action = {};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
