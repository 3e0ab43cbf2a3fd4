/* Preloaded by a test: an allocator that discards pages in every call, and gives each block a mapping. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct header {
  char* mapping;
  size_t mapped_bytes;
};

static struct header* header_of(void* block) {
  return (struct header*)((uintptr_t)block - sizeof(struct header));
}

void* memalign(size_t alignment, size_t bytes) {
  if (alignment < sizeof(struct header)) alignment = sizeof(struct header);
  const size_t total = bytes + 2 * alignment;
  char* mapping = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return NULL;
  madvise(mapping, total, MADV_DONTNEED);
  char* block = mapping + alignment - (uintptr_t)mapping % alignment;
  *header_of(block) = (struct header){mapping, total};
  return block;
}

void* malloc(size_t bytes) { return memalign(1, bytes); }
void* calloc(size_t count, size_t bytes) { return memalign(1, count * bytes); }
void* aligned_alloc(size_t alignment, size_t bytes) { return memalign(alignment, bytes); }

int posix_memalign(void** block, size_t alignment, size_t bytes) {
  *block = memalign(alignment, bytes);
  return *block != NULL ? 0 : ENOMEM;
}

void free(void* block) {
  if (block != NULL) munmap(header_of(block)->mapping, header_of(block)->mapped_bytes);
}

void* realloc(void* block, size_t bytes) {
  void* moved = malloc(bytes);
  if (block == NULL || moved == NULL) return moved;
  const size_t held = (size_t)(header_of(block)->mapping + header_of(block)->mapped_bytes - (char*)block);
  memcpy(moved, block, held < bytes ? held : bytes);
  free(block);
  return moved;
}
