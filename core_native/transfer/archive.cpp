#include "transfer/archive.h"

#include <algorithm>
#include <cstring>

#include "support/booking.h"
#include "support/parallel.h"
#include "transfer/locked_streams.h"

namespace tmsi {

size_t Archive::bytes_in(size_t chunk) const { return std::min(kChunk, total() - chunk * kChunk); }

// Calls copy(piece, offset in the piece, offset in the chunk, size) for each piece in the chunk.
template <typename Copy>
void Archive::for_each_part(size_t chunk, const Copy& copy) const {
  const size_t begin = chunk * kChunk;
  const size_t end = begin + bytes_in(chunk);
  const auto after = std::upper_bound(starts_.begin(), starts_.end(), begin);
  for (auto piece = static_cast<size_t>(after - starts_.begin()) - 1; starts_[piece] < end;
       ++piece) {
    const size_t from = std::max(begin, starts_[piece]);
    const size_t to = std::min(end, starts_[piece + 1]);
    if (to > from) copy(piece, from - starts_[piece], from - begin, to - from);
  }
}

void Archive::write(const std::vector<tmsi_range>& pieces, Meter meter) {
  if (starts_.size() > 1) throw Error(TMSI_INVALID, "an archive is written only once");
  try {
    for (const tmsi_range& piece : pieces) starts_.push_back(total() + piece.size);
    if (total() == 0) return;
    checksums_.resize(round_up(total(), kChunk) / kChunk);
    HostBooking booking(file_.require_room(total()));
    file_.reserve(0, round_up(total(), codec::kRowBytes));
    booking.taken(total());
    meter.expect(total());
    const HostPages buffers(kStreams * kChunk);
    parallel_for(checksums_.size(), kStreams, [&](size_t chunk, size_t stream) {
      char* buffer = buffers.data() + stream * kChunk;
      for_each_part(chunk, [&](size_t piece, size_t in_piece, size_t in_chunk, size_t size) {
        std::memcpy(buffer + in_chunk, pointer(pieces[piece].address + in_piece), size);
      });
      checksums_[chunk] =
          file_.write(chunk * kChunk, buffer, round_up(bytes_in(chunk), codec::kRowBytes));
      meter.advance(bytes_in(chunk));
    });
    file_.flush();
  } catch (...) {
    file_.give_back(0, round_up(total(), kChunk));
    starts_.resize(1);
    checksums_.clear();
    throw;
  }
}

void Archive::read(const std::vector<Address>& addresses, int device, Meter meter) {
  if (addresses.size() != starts_.size() - 1) {
    throw Error(TMSI_INVALID, "the archive holds " + std::to_string(starts_.size() - 1) +
                                  " pieces, not " + std::to_string(addresses.size()));
  }
  for (size_t piece = 0; piece < addresses.size(); ++piece) {
    if (addresses[piece]) meter.expect(starts_[piece + 1] - starts_[piece]);
  }
  // A CPU device of its own: a forked child has not inherited the shared one's buffers.
  Device cpu = make_cpu_device();
  Device& target = device == TMSI_CPU ? cpu : Device::get(device);
  target.memory->synchronize();  // torch may have reused blocks that queued work still needs
  const LockedStreams streams(target, Direction::kRestore);
  parallel_for(checksums_.size(), kStreams, [&](size_t chunk, size_t stream) {
    size_t wanted = 0;
    for_each_part(chunk, [&](size_t piece, size_t, size_t, size_t size) {
      if (addresses[piece]) wanted += size;
    });
    if (wanted == 0) return;
    char* buffer = streams->buffer(stream);
    file_.read(chunk * kChunk, buffer, round_up(bytes_in(chunk), codec::kRowBytes),
               checksums_[chunk]);
    for_each_part(chunk, [&](size_t piece, size_t in_piece, size_t in_chunk, size_t size) {
      if (addresses[piece])
        streams->copy_in(stream, addresses[piece] + in_piece, buffer + in_chunk, size);
    });
    streams->wait(stream);
    meter.advance(wanted);
  });
}

}  // namespace tmsi
