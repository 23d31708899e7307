// The machine's record of bookings: how many bytes each process is about to take.
//
// A process shows its bytes as the length of a read lock on the folder /dev/shm, at a random place.
// So no file is made or written, any user can take part, no lock ever waits for another, and the
// kernel lifts the lock of a process that dies. A forked child starts with nothing booked.
#pragma once

#include <cstdint>

namespace tmsi::ledger {

// If the folder cannot be locked, `add` warns, and only this process's own bookings count.
void add(uint64_t bytes);
void remove(uint64_t bytes) noexcept;

// Of all processes. It misses no booking that lasts from before the call until after it.
uint64_t total();

// Throws unless processes can see each other's bookings.
void require_working();

}  // namespace tmsi::ledger
