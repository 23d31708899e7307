// Gives the CPU reference a C interface, for the tests in Python.
#include "codec/reference.h"

namespace codec = tmsi::codec;

extern "C" {

size_t key_size() { return sizeof(codec::Key); }
const codec::Key* process_key() { return &codec::process_key(); }
unsigned packed_bytes(unsigned escapes, bool wide) { return codec::packed_bytes(escapes, wide); }
void survey(const codec::Key* key, codec::Survey* entry) { codec::survey(*key, *entry); }
void pack(const codec::Job* job) { codec::pack(*job); }
void unpack(const codec::Job* job) { codec::unpack(*job); }

void hash(const codec::Key* key, const void* data, size_t bytes, codec::Hash* out) {
  *out = codec::hash(*key, data, bytes);
}

}  // extern "C"
