#include "core/network/file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <limits>
#include <memory>
#include <system_error>
#include <utility>

#include "core/check.h"
#include "core/geometry.h"

namespace tapconv::detail::network {
namespace {

static_assert(std::endian::native == std::endian::little, "network files are little-endian, and are read in place");

constexpr std::uint32_t kVersion = 1;
constexpr std::array<char, 8> kMagic{'\x89', 'T', 'A', 'P', '\r', '\n', '\x1a', '\n'};
constexpr std::int64_t kWord = 8;

struct Header {
  std::array<char, 8> magic;
  std::uint32_t version, checksum;
  std::uint64_t body_bytes;
};
static_assert(sizeof(Header) == 24);

/// zlib's CRC-32.
std::uint32_t crc32(Bytes bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ ((table[byte] & 1) != 0 ? 0xedb88320 : 0);
    }
    return table;
  }();
  std::uint32_t sum = ~std::uint32_t{0};
  for (const std::byte byte : bytes) sum = (sum >> 8) ^ kTable[(sum ^ std::to_integer<std::uint32_t>(byte)) & 0xff];
  return ~sum;
}

/// `start` is the beginning of a file of `size` bytes.
Header checked_header(Bytes start, std::uint64_t size, std::int64_t max_bytes) {
  require(!start.empty(), "the file is empty");
  require(std::memcmp(start.data(), kMagic.data(), std::min(start.size(), kMagic.size())) == 0,
          "this is not a tapconv network: make one with tapconv.export, or from ONNX with tapconv convert");
  require(start.size() >= sizeof(Header), "the file is truncated: it ends after ", size, " bytes, within its header");
  Header header{};
  std::memcpy(&header, start.data(), sizeof(Header));
  require(header.version != 0, "the file is corrupted: its format version is 0");
  require(header.version <= kVersion, "the file has format version ", header.version,
          ", but this tapconv reads only up to version ", kVersion, ": use a newer tapconv");
  const std::uint64_t body = size - sizeof(Header);
  require(header.body_bytes == body, body < header.body_bytes ? "the file is truncated" : "the file is corrupted",
          ": its header promises ", header.body_bytes, " more bytes, but ", body, " follow");
  require(std::cmp_less_equal(size, max_bytes), "the file has ", size, " bytes, but max_bytes is ", max_bytes);
  return header;
}

}  // namespace

std::vector<std::byte> read_file(const std::filesystem::path& path, std::int64_t max_bytes) {
  const std::uintmax_t size = std::filesystem::file_size(path);
  const auto close = [](std::FILE* opened) { std::fclose(opened); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  if (!file) throw std::system_error(errno, std::generic_category(), path.string());
  std::vector<std::byte> bytes;
  const auto read_up_to = [&](std::size_t end) {
    const std::size_t begin = bytes.size();
    bytes.resize(end);
    if (end > begin) bytes.resize(begin + std::fread(bytes.data() + begin, 1, end - begin, file.get()));
    if (std::ferror(file.get()) != 0) throw std::system_error(errno, std::generic_category(), path.string());
  };
  read_up_to(std::min<std::uintmax_t>(size, sizeof(Header)));
  checked_header(bytes, size, max_bytes);
  read_up_to(size);
  return bytes;
}

Bytes checked_body(Bytes file, std::int64_t max_bytes) {
  const Header header = checked_header(file, file.size(), max_bytes);
  const Bytes body = file.subspan(sizeof(Header));
  require(crc32(body) == header.checksum, "the file is corrupted: its checksum does not match its contents");
  return body;
}

Bytes FieldReader::bytes(std::int64_t count) {
  require(count >= 0 && count <= bytes_left() / kWord * kWord, "a field of ", count, " bytes does not fit the ",
          bytes_left(), " that are left of the file");
  const Bytes taken = left_.first(count);
  left_ = left_.subspan(round_up(count, kWord));
  return taken;
}

std::int64_t FieldReader::integer() {
  std::int64_t value = 0;
  std::memcpy(&value, bytes(kWord).data(), kWord);
  return value;
}

std::int64_t FieldReader::integer(const char* name, std::int64_t least, std::int64_t most) {
  const std::int64_t value = integer();
  require(value >= least && value <= most, name, " must be between ", least, " and ", most, ", not ", value);
  return value;
}

int FieldReader::count() {
  const std::int64_t most = std::min<std::int64_t>(bytes_left() / kWord, std::numeric_limits<int>::max() / 2);
  return static_cast<int>(integer("the length of a list", 0, most));
}

double FieldReader::real() { return std::bit_cast<double>(integer()); }

Shape FieldReader::shape() {
  std::array<std::int64_t, Shape::kMaxRank> storage{};
  const auto extents = std::span(storage).first(integer("the number of axes", 0, Shape::kMaxRank));
  for (std::int64_t& extent : extents) extent = integer("an extent", 0, std::numeric_limits<std::int32_t>::max());
  return Shape(extents);
}

std::string FieldReader::text() {
  const Bytes letters = bytes(integer());
  std::string text(reinterpret_cast<const char*>(letters.data()), letters.size());
  require(std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; }),
          "a text is not printable ASCII");
  return text;
}

DType FieldReader::dtype() {
  constexpr std::array kCodes{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  return kCodes[integer("a dtype", 0, std::ssize(kCodes) - 1)];
}

}  // namespace tapconv::detail::network
