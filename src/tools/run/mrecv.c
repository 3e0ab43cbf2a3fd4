/* libpinion-mrecv.so, which `pinion run` preloads: it mends MPI_Mrecv and MPI_Imrecv in Open MPI.
 *
 * Open MPI's libfabric layer receives a type that has gaps into a temporary buffer. After an ordinary receive
 * it unpacks that buffer; after a matched one (ompi_mtl_ofi_mrecv_callback) it does not, and reports success.
 * No provider can tell, so these wrappers receive the message as MPI_PACKED and unpack it themselves.
 *
 * It is built without mpi.h, and needs only the C library. Calls of any other MPI pass through untouched.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Open MPI's binary interface, in which handles are pointers. */
typedef void* Handle;
typedef struct {
  int source, tag, error, cancelled;
  size_t bytes;
} Status;
enum { mpi_success = 0, mpi_err_no_mem = 39 };
enum { combiner_named = 0, combiner_dup = 1, combiner_contiguous = 2 };

/* The last argument is a status or a request. */
typedef int Receive(void* buffer, int count, Handle type, Handle* message, void* result);

static int note_mpi_library(struct dl_phdr_info* library, size_t size, void* path) {
  (void)size;
  if (strstr(library->dlpi_name, "/libmpi") == NULL) return 0;
  *(const char**)path = library->dlpi_name;
  return 1;
}

/* Where the call would have gone without this library. An interpreter may have loaded MPI privately. */
static void* next_symbol(const char* name) {
  void* symbol = dlsym(RTLD_NEXT, name);
  const char* path = NULL;
  if (symbol != NULL || dl_iterate_phdr(note_mpi_library, &path) == 0) return symbol;
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library == NULL) return NULL;
  symbol = dlsym(library, name);
  dlclose(library);
  return symbol;
}

typedef struct {
  Handle packed;
  Receive* mrecv;
  int (*size)(Handle, long long*);
  int (*extent)(Handle, intptr_t*, intptr_t*);
  int (*envelope)(Handle, int*, int*, int*, int*);
  int (*contents)(Handle, int, int, int, int*, intptr_t*, Handle*);
  int (*free_type)(Handle*);
  int (*start_request)(int (*)(void*, Status*), int (*)(void*), int (*)(void*, int), void*, Handle*);
  int (*complete_request)(Handle);
  /* Unlike MPI_Unpack, it takes a message that ends inside an element, and needs no communicator. */
  int (*copy)(const void*, size_t, Handle, void*, size_t, Handle);
} OpenMpi;

/* False under another MPI, and behind the MPI standard's binary interface, whose handles differ. */
static bool find_open_mpi(OpenMpi* mpi) {
  mpi->copy = next_symbol("ompi_datatype_sndrcv");
  mpi->mrecv = next_symbol("PMPI_Mrecv");
  Dl_info place;
  if (mpi->copy == NULL || dladdr(mpi->mrecv, &place) == 0 || strstr(place.dli_fname, "libmpi_abi") != NULL)
    return false;
  /* A program that names MPI_PACKED holds the only valid copy of it. */
  mpi->packed = dlsym(RTLD_DEFAULT, "ompi_mpi_packed");
  if (mpi->packed == NULL) mpi->packed = next_symbol("ompi_mpi_packed");
  mpi->size = next_symbol("PMPI_Type_size_x");
  mpi->extent = next_symbol("PMPI_Type_get_extent");
  mpi->envelope = next_symbol("PMPI_Type_get_envelope");
  mpi->contents = next_symbol("PMPI_Type_get_contents");
  mpi->free_type = next_symbol("PMPI_Type_free");
  mpi->start_request = next_symbol("PMPI_Grequest_start");
  mpi->complete_request = next_symbol("PMPI_Grequest_complete");
  return true;
}

static int combiner_of(const OpenMpi* mpi, Handle type) {
  int integers = 0, addresses = 0, types = 0, combiner = combiner_named;
  mpi->envelope(type, &integers, &addresses, &types, &combiner);
  return combiner;
}

/* Whether Open MPI is sure to receive the type in place. */
static bool is_plain(const OpenMpi* mpi, Handle type) {
  const int combiner = combiner_of(mpi, type);
  if (combiner == combiner_named) {
    long long size = 0;
    intptr_t lower_bound = 0, extent = 0;
    mpi->size(type, &size);
    mpi->extent(type, &lower_bound, &extent);
    return size == extent;
  }
  if (combiner != combiner_dup && combiner != combiner_contiguous) return false;
  int count = 0;
  intptr_t unused = 0;
  Handle inner = NULL;
  if (mpi->contents(type, 1, 0, 1, &count, &unused, &inner) != mpi_success) return false;
  const bool plain = is_plain(mpi, inner);
  if (combiner_of(mpi, inner) != combiner_named) mpi->free_type(&inner);
  return plain;
}

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes);
  if (memory == NULL) fprintf(stderr, "pinion: no memory for %zu bytes of a matched receive\n", bytes);
  return memory;
}

/* A message that does not fit, in 2 GiB or in the memory that is left, ends in MPI_ERR_TRUNCATE. */
static int receive_and_unpack(const OpenMpi* mpi, void* buffer, int count, Handle type, Handle* message,
                              Status* status) {
  long long size = 0;
  mpi->size(type, &size);
  int room = size > INT_MAX / count ? INT_MAX : (int)size * count;
  void* packed = allocate((size_t)room + 1);
  if (packed == NULL) room = 0;
  Status unwanted;
  if (status == NULL) status = &unwanted;
  int result = mpi->mrecv(packed, room, mpi->packed, message, status);
  if (result == mpi_success && status->bytes > 0)
    result = mpi->copy(packed, status->bytes, mpi->packed, buffer, (size_t)count, type);
  free(packed);
  return result;
}

static int give_status(void* kept, Status* status) {
  *status = *(Status*)kept;
  return mpi_success;
}

static int free_status(void* kept) {
  free(kept);
  return mpi_success;
}

static int ignore_cancel(void* kept, int complete) {
  (void)kept, (void)complete;
  return mpi_success;
}

/* MPI has no hook at a request's completion. The message is matched already, so it is received at once. */
static int receive_as_request(const OpenMpi* mpi, void* buffer, int count, Handle type, Handle* message,
                              Handle* request) {
  Status* status = allocate(sizeof *status);
  if (status == NULL) return mpi_err_no_mem;
  *status = (Status){0};
  int result = receive_and_unpack(mpi, buffer, count, type, message, status);
  if (result == mpi_success)
    result = mpi->start_request(give_status, free_status, ignore_cancel, status, request);
  if (result == mpi_success) return mpi->complete_request(*request);
  free(status);
  return result;
}

typedef struct {
  Receive* next;
  bool is_open_mpi;
  OpenMpi mpi;
} Route;

static void find_route(Route* route, const char* name) {
  route->is_open_mpi = find_open_mpi(&route->mpi);
  route->next = next_symbol(name);
  if (route->next != NULL) return;
  /* What the dynamic linker would have done. */
  fprintf(stderr, "pinion: %s was called, but no MPI library is loaded\n", name);
  _Exit(127);
}

/* Each thread looks the symbols up once. Fortran and profilers call the PMPI_ names. */
#define WRAP(name, mended)                                                        \
  int name(void* buffer, int count, Handle type, Handle* message, void* result) { \
    static _Thread_local Route route;                                             \
    if (route.next == NULL) find_route(&route, #name);                            \
    if (route.is_open_mpi && count > 0 && !is_plain(&route.mpi, type))            \
      return mended(&route.mpi, buffer, count, type, message, result);            \
    return route.next(buffer, count, type, message, result);                      \
  }

WRAP(MPI_Mrecv, receive_and_unpack)
WRAP(PMPI_Mrecv, receive_and_unpack)
WRAP(MPI_Imrecv, receive_as_request)
WRAP(PMPI_Imrecv, receive_as_request)
